"""Check the weights in a safetensors file, by default those of distilbert/distilgpt2.

    pip install ".[examples]"
    python examples/check_weights.py [FILE]

The exit status is 0 if they are sound, 1 if not, and 2 if they could not be read.
"""

import argparse
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

import arraycheck as ac

MODEL = "distilbert/distilgpt2"
DTYPES = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "C64": "<c8",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}


def read_weights(path):
    # safetensors.numpy cannot load float8, so take the bytes and name their dtype here.
    weights = {}
    for name, tensor in sorted(safetensors.deserialize(Path(path).read_bytes())):
        if tensor["dtype"] not in DTYPES:
            raise ValueError(f"{name} has dtype {tensor['dtype']}, which this example cannot read")
        weights[name] = np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(
            tensor["shape"]
        )
    if not weights:
        raise ValueError("it holds no tensors")
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help=f"a safetensors file (default: download {MODEL})")
    path = parser.parse_args().file
    try:
        if path is None:
            from huggingface_hub import hf_hub_download

            weights = read_weights(hf_hub_download(MODEL, "model.safetensors"))
        else:
            weights = read_weights(path)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        parser.exit(2, f"cannot read {path or MODEL}: {error}\n")
    s = ac.stats(weights)
    print(s)
    return 0 if s.ok else 1


if __name__ == "__main__":
    sys.exit(main())
