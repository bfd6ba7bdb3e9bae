"""Where a monitor's figures go, and that training goes on if they cannot."""

import math
import types
import warnings
from pathlib import Path

import numpy as np
import pytest

import arraycheck as ac
from arraycheck.logs.alerts import ALERT_TAG, read_alert


def test_a_function_and_a_writer_get_the_same_scalars(monitor):
    by_function, by_writer = [], []
    writer = types.SimpleNamespace(add_scalar=lambda *row: by_writer.append(row))
    for log in (
        lambda scalars, step: by_function.extend((*x, step) for x in scalars.items()),
        writer,
    ):
        watching = monitor(log=log, every=2)
        for loss in (np.float32([1, 3]), 4):
            watching.observe(loss=loss, grads=[np.float16([3, -4])], rate=0.5)
    assert by_function == by_writer
    assert {type(value) for _, value, _ in by_writer} == {float}
    second = {name: value for name, value, step in by_writer if step == 1}
    names = ("loss", "grad_norm", "rate", "skipped")
    assert second == dict(
        zip([f"arraycheck/{name}" for name in names], (4, 5, 0.5, 0), strict=True)
    )
    assert {("arraycheck/loss", 2, 0), ("arraycheck/max_observed", 4, 0)} < set(by_writer)


def test_a_sink_that_fails_gives_one_warning_and_is_tried_again(monitor):
    steps = []

    def log(scalars, step):
        if 1 <= step <= 3:
            raise ConnectionError("offline")
        steps.append(step)

    watching = monitor(log=log)
    with pytest.warns(RuntimeWarning, match="offline.*Training goes on") as caught:  # noqa: PT031
        for _ in range(5):
            watching.observe(loss=1.0)
    assert (len(caught), steps) == (1, [0, 4])


def test_not_even_if_warnings_are_errors(monitor, caplog):
    with warnings.catch_warnings(action="error"):
        monitor(log=lambda scalars, step: 1 / 0).observe(loss=1.0)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")
def test_a_full_disk_gives_one_warning(monitor, tmp_path):
    (tmp_path / "worker_cpu").symlink_to("/dev/full")
    watching = monitor(every=1, on_failure="skip")
    with ac.options(output_dir=tmp_path), pytest.warns(RuntimeWarning, match="No space") as caught:  # noqa: PT031
        for loss in (1.0, math.nan, 1.0):
            watching.observe(loss=loss)
    assert (len(caught), watching.step, watching.skipped) == (1, 3, 1)


def test_a_name_stays_text_in_the_log_and_on_the_console(monitor, tmp_path, caplog):
    name = "a\n[PRECISION] \x1b[2J, format=1"
    with ac.options(output_dir=tmp_path):
        monitor(on_failure="skip").observe(grads={name: math.inf})
    assert "\x1b" not in caplog.text
    assert [record.name for record in ac.read_log(tmp_path)] == [f"grads.{name}"]
    [line] = [x for x in (tmp_path / "worker_cpu").read_text().splitlines() if ALERT_TAG in x]
    assert read_alert(line)[:3] == ("non-finite", 0, f"grads.{name}")


@pytest.mark.needs("torch")
def test_the_log_has_each_tensor_at_its_step(kit, monitor, tmp_path):
    job = kit.make()
    with ac.options(output_dir=tmp_path):
        watching = monitor(*job, every=2, on_failure="skip")
        kit.train(*job, watching.steps(kit.batches(4, [(3, [0], kit.BACKWARD)])))
    records = ac.read_log(tmp_path)
    assert {(r.op, r.phase, r.name) for r in records if r.step == 2} == {
        ("loss", "forward", "loss"),
        *(("activation", "forward", name) for name in ("stem", "dropout", "gate", "head", "Net")),
        *(("weight", None, name) for name, _ in job[0].named_parameters()),
        *(("gradient", "backward", name) for name, _ in job[0].named_parameters()),
    }
    assert [(r.step, r.name) for r in records if r.finding] == [(3, "gate.gain")]
    assert not any(r.step == 1 for r in records)


@pytest.mark.needs("torch")
def test_an_activation_that_grows_in_float16(torch, monitor):
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(2, 2), torch.nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    watching = monitor(model, optimizer, every=5)
    for step in range(60):
        with torch.autocast("cpu", torch.float16):
            model(torch.full((1, 2), 100 * 1.1**step)).sum().backward()
        optimizer.step()
    [alert] = watching.alerts
    assert (alert.kind, alert.name) == ("growth", "1")
    assert "the output of 1 has reached" in alert.message


@pytest.mark.needs("torch")
def test_a_spike_that_clipping_hides(torch, monitor):
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], 0.0)
    watching = monitor(optimizer=optimizer)
    for step in range(50):
        (weight * (1000 if step == 40 else 2)).sum().backward()
        torch.nn.utils.clip_grad_norm_([weight], 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert [(alert.step, alert.name) for alert in watching.alerts] == [(40, "grad_norm")]
