"""Find which modules of a pretrained language model must stay in float32.

    pip install ".[torch]" transformers
    python examples/what_needs_float32.py [--model NAME] [--dtype DTYPE] [--rtol RTOL]

The result that has to be right is the probability of each next token.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import arraycheck as ac

TEXT = "The quick brown fox jumps over the"
RTOLS = {"bfloat16": 0.02, "float16": 0.004}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a directory")
    parser.add_argument("--dtype", choices=RTOLS, help="by default, both")
    parser.add_argument("--rtol", type=float, help=f"by default, {RTOLS}")
    options = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt")
    for dtype in [options.dtype] if options.dtype else RTOLS:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, dtype))
        found = ac.accuracy(probabilities, rtol=options.rtol or RTOLS[dtype])(model, tokens)
        print(found, end="\n\n")
        print(f"{dtype}: keep in float32: {', '.join(found.needs_wider) or 'nothing'}\n")


@torch.no_grad()
def probabilities(model, tokens):
    return model(**tokens).logits.float().softmax(-1)


if __name__ == "__main__":
    main()
