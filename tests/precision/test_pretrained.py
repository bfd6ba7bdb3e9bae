"""What must stay in float32 in a real model, checked by changing the model."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("pretrained")

EXAMPLE = Path(__file__).parents[2] / "examples" / "what_needs_float32.py"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_distilgpt2_needs_its_last_layer_in_float32(torch, dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    command = [sys.executable, EXAMPLE, "--dtype", dtype]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"{dtype}: keep in float32: lm_head\n" in output
    assert "in lm_head in float32" in " ".join(output.split())

    example, name = runpy.run_path(EXAMPLE), "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(example["TEXT"], return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    with torch.no_grad():
        narrow = example["probabilities"](model, tokens)
        hidden = model.transformer(**tokens).last_hidden_state
        fixed = (hidden.float() @ model.lm_head.weight.float().T).softmax(-1)
        exact = model.double()(**tokens).logits.softmax(-1)
    errors = [float((x - exact).abs().max() / exact.max()) for x in (fixed, narrow)]
    assert errors[0] <= example["RTOLS"][dtype] < errors[1]
