"""Comparing runs that `watch` logged."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import arraycheck as ac


@pytest.mark.needs("torch")
def test_mixed_precision_with_a_loss_scale(tmp_path, torch):
    def run(name, *, half, scale=1.0, weight=1.0):
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8)
        model, x = torch.nn.Sequential(*layers), torch.randn(8, 16)
        with ac.options(output_dir=tmp_path / name), ac.watch(level="all"):
            with torch.autocast("cpu", torch.float16, enabled=half):
                y = model(x)
            (y.float().square().mean() * (weight * scale)).backward()
        return tmp_path / name

    reference = run("reference", half=False, weight=1e-7)
    first = ac.compare(reference, run("unscaled", half=True, weight=1e-7)).first
    assert (first.finding, first.phase, first.b.dtype) == ("underflow", "backward", "float16")
    scaled = run("scaled", half=True, weight=1e-7, scale=2.0**24)
    comparison = ac.compare(reference, scaled, loss_scale=2.0**24)
    assert comparison.ok, comparison
    assert ac.compare(reference, scaled, loss_scale=2.0**23).first.finding == "drift"
    assert "_to_copy" in {row.op for row in comparison.unpaired}
    assert [row.op for row in comparison.rows if row.a and row.b].count("addmm") == 2


@pytest.mark.needs("jax")
def test_a_compiled_jax_program_agrees_with_itself(tmp_path):
    import jax
    import jax.numpy as jnp

    def loss(weights, x):
        return sum(jnp.tanh(x @ w).mean() for w in weights)

    watched = ac.watch(jax.jit(jax.grad(loss)), level="all")
    x, *weights = np.random.default_rng(0).normal(size=(5, 16, 16)).astype("float32")
    for name, factor in [("a", 1), ("b", 1), ("wrong", 2)]:
        with ac.options(output_dir=tmp_path / name):
            for _ in range(3):
                watched([*weights[:3], factor * weights[3]], x)
            jax.effects_barrier()
    same = ac.compare(tmp_path / "a", tmp_path / "b")
    assert (same.ok, len(same.unpaired)) == (True, 0), same
    findings = ac.compare(tmp_path / "a", tmp_path / "wrong").findings
    assert [row.op for row in findings if row.phase == "forward"].count("dot_general") == 3


@pytest.mark.needs("pretrained")
def test_distilgpt2_overflows_in_its_gelu(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "compare_precisions.py"
    command = [sys.executable, example, "--logs", tmp_path / "logs"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    first = ac.compare(tmp_path / "logs" / "float32", tmp_path / "logs" / "float16").first
    assert (first.finding, first.op) == ("non-finite", "pow")
    assert first.name.endswith("mlp.act")
    assert first.a.max > 65504
    assert first.reason in output
