"""Watch a pretrained language model in float32 and in float16, and find where the two runs part.

    pip install ".[torch]" transformers
    python examples/compare_precisions.py [--model NAME] [--logs DIRECTORY]

With --logs, `arraycheck compare DIRECTORY/float32 DIRECTORY/float16 --html page.html` draws them.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import arraycheck as ac

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs far away into the forest."


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a directory")
    parser.add_argument("--logs", type=Path, help="a new directory to keep the logs in")
    options = parser.parse_args()
    if options.logs and options.logs.exists():
        parser.error(f"{options.logs} exists, and its logs would be appended to")

    tokens = AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt")
    with tempfile.TemporaryDirectory() as scratch:
        logs = options.logs or Path(scratch)
        for dtype in ("float32", "float16"):
            model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, dtype))
            with ac.options(output_dir=logs / dtype), ac.watch(level="all"), torch.no_grad():
                model(**tokens)
        print(ac.compare(logs / "float32", logs / "float16"))


if __name__ == "__main__":
    main()
