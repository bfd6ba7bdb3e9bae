"""The speed and memory of `scan` on each checkpoint format, as whole processes.

    python benchmarks/formats.py [--gigabytes 1] [FORMAT ...]

Each checkpoint is written by the format's own library, and is in the file cache when it is read.
It needs three times that size of free memory, and once that size in the temporary directory.
"""

import argparse
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from cli import COMMAND, PLAIN_READ, cost, process
from timing import machine, race, row, section

TENSOR = np.random.default_rng(0).standard_normal((2048, 4096), np.float32)  # 32 MiB
READ_ALL = f"""
import pathlib, sys
root = pathlib.Path(sys.argv[1])
for sys.argv[1] in filter(pathlib.Path.is_file, root.rglob("*")):
    exec({PLAIN_READ!r})
"""


def as_tensors(arrays):
    import torch

    return {name: torch.tensor(x) for name, x in arrays.items()}


def pytorch(folder, arrays):
    import torch

    torch.save(as_tensors(arrays), folder / "model.pt")


def distributed(folder, arrays):
    import torch.distributed.checkpoint as dcp

    dcp.save(as_tensors(arrays), checkpoint_id=folder, no_dist=True)


def orbax(folder, arrays):
    import orbax.checkpoint as ocp

    ocp.PyTreeCheckpointer().save(folder / "step", arrays)


def flax(folder, arrays):
    from flax import serialization

    (folder / "model.msgpack").write_bytes(serialization.to_bytes(arrays))


def keras(folder, arrays):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    rows, columns = TENSOR.shape
    layers = [keras.layers.Embedding(rows, columns, embeddings_initializer="zeros") for _ in arrays]
    indices = keras.Input((1,), dtype="int32")
    model = keras.Model(indices, [layer(indices) for layer in layers])
    model.set_weights(list(arrays.values()))
    model.save(folder / "model.keras")


def onnx(folder, arrays):
    import onnx

    tensors = [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items()]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], tensors))
    is_too_large = len(arrays) * TENSOR.nbytes >= 2**31  # for one protobuf message
    onnx.save(model, folder / "model.onnx", save_as_external_data=is_too_large)


def gguf(folder, arrays):
    import gguf

    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(TENSOR, kind)
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_token_list([f"token {number}" for number in range(150_000)])
    for number in range(len(arrays) * TENSOR.nbytes // blocks.nbytes):
        writer.add_tensor(f"w{number}", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


WRITERS = {
    "PyTorch": pytorch,
    "distributed": distributed,
    "Orbax": orbax,
    "Flax": flax,
    "Keras": keras,
    "ONNX": onnx,
    "GGUF": gguf,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1.0, help="of each checkpoint")
    parser.add_argument("formats", nargs="*", default=WRITERS, help=", ".join(WRITERS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    count = max(1, round(options.gigabytes * 2**30 / TENSOR.nbytes))
    arrays = {f"w{number}": TENSOR for number in range(count)}
    print(f"{machine()}; numpy {np.__version__}")
    size = count * TENSOR.nbytes / 2**30
    section(f"Cached checkpoints of {size:.3g} GiB, in tensors of 32 MiB.", "figure")
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.formats:
            (folder := Path(temporary, name)).mkdir()
            WRITERS[name](folder, arrays)
            os.sync()  # or the writing goes on during the timing
            scan = process(*COMMAND, "scan", folder)
            seconds = race(
                {"scan": scan, "read": process(sys.executable, "-c", READ_ALL, folder)}, 3
            )
            work = f"`scan` of {name} ({seconds['scan']:.2f} s) / a plain read"
            row(work, seconds["scan"] / seconds["read"], 1.5)
            row(f"MB for {name}", cost("scan", folder)[1], 256)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
