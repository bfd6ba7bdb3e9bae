"""A monitor beside `GradScaler`."""

import copy
import pickle

import pytest

import arraycheck as ac

from support.origins import failure

pytestmark = pytest.mark.needs("torch")


def in_float16(torch, kit, *, fused=False, **scaling):
    model, _ = kit.make(norm=True)
    model.forward = torch.autocast("cpu", torch.float16)(model.forward)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=fused)
    return model, optimizer, torch.amp.GradScaler("cpu", **scaling)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [None, 1.0])
def test_its_own_overflows_are_no_alert_and_change_nothing(torch, kit, monitor, fused, clip):
    ends, logged = [], []
    for is_monitored in (False, True):
        *job, scaler = in_float16(torch, kit, fused=fused, init_scale=2.0**45, growth_interval=3)
        loader = kit.batches(60)
        if is_monitored:
            watching = monitor(*job, scaler=scaler, log=lambda scalars, _: logged.append(scalars))
            loader = watching.steps(loader)
        kit.train(*job, loader, scaler=scaler, clip=clip)
        ends.append([kit.state_of(*job), scaler.state_dict()])
    kit.assert_same(*ends)
    assert (watching.alerts, watching.step, watching.skipped) == ([], 60, 0)
    assert sum("arraycheck/grad_norm" not in scalars for scalars in logged) > 25  # the overflows
    assert logged[0]["arraycheck/loss_scale"] == 2.0**45
    unscaled = [
        s[key] for s in logged for key in ("arraycheck/loss", "arraycheck/grad_norm") if key in s
    ]
    assert 0.01 < min(unscaled) <= max(unscaled) < 20


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scale", [2.0**16, 2.0**30])
def test_a_nan_that_no_scale_cures(torch, kit, monitor, fused, scale):
    model, _ = kit.make()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    watching = monitor(model, optimizer, scaler=scaler)
    loader = kit.batches(40, [(number, [3], kit.BACKWARD) for number in range(5, 40)])
    error = failure(kit.train, model, optimizer, watching.steps(loader), scaler=scaler)
    [alert] = watching.alerts
    assert alert.kind == "loss-scale"
    kit.assert_gate(alert, 5 + 18, "backward", [3])
    assert "No loss scale cures it" in str(error)


def test_one_that_comes_only_now_and_then(torch, kit, monitor):
    job, scaler = kit.make(), torch.amp.GradScaler("cpu")
    watching = monitor(*job, scaler=scaler)
    loader = kit.batches(80, [(number, [3], kit.BACKWARD) for number in range(0, 80, 3)])
    assert failure(kit.train, *job, loader, scaler=scaler).step == 18 * 3
    assert watching.alerts[0].name == "gate.gain"


def test_under_skip_it_is_one_alert_and_then_a_stop(torch, kit, monitor):
    job, scaler = kit.make(), torch.amp.GradScaler("cpu")
    watching = monitor(*job, scaler=scaler, on_failure="skip")
    loader = kit.batches(90, [(number, [3], kit.BACKWARD) for number in range(90)])
    error = failure(kit.train, *job, watching.steps(loader), scaler=scaler)
    assert "no longer training" in str(error)
    assert [(alert.kind, alert.step) for alert in watching.alerts] == [("loss-scale", 18)]


def test_a_loss_that_is_nan_fails_at_once_though_other_gradients_overflow(torch, kit, monitor):
    *job, scaler = in_float16(torch, kit, init_scale=2.0**40)
    watching = monitor(*job, scaler=scaler, on_failure="skip")
    loader = watching.steps(kit.batches(6, [(3, [6], kit.FORWARD)]))
    kit.train(*job, loader, scaler=scaler, accumulate=2)
    [alert] = watching.alerts
    assert alert.kind == "non-finite"
    kit.assert_gate(alert, 1, "forward", [6], micro_batch=1)
    assert (scaler.get_scale(), ac.all_finite(job[0])) == (2.0**37, True)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_was_not_passed_causes_no_false_alarm(torch, kit, monitor, fused):
    *job, scaler = in_float16(torch, kit, fused=fused, init_scale=2.0**24)
    watching = monitor(*job)
    kit.train(*job, kit.batches(20), scaler=scaler)
    assert scaler.get_scale() < 2.0**20
    assert watching.alerts == []


@pytest.mark.parametrize("fused", [False, True])
def test_but_if_it_skips_for_ever_there_is_a_warning(torch, kit, monitor, fused):
    *job, scaler = in_float16(torch, kit, fused=fused)
    monitor(*job)
    with pytest.warns(RuntimeWarning, match="pass scaler="):
        kit.train(*job, kit.batches(25, [(n, [0], kit.BACKWARD) for n in range(25)]), scaler=scaler)


def test_a_copy_of_the_scaler_is_its_own(torch, kit, monitor):
    job, scaler = kit.make(), torch.amp.GradScaler("cpu")
    watching = monitor(*job, scaler=scaler)
    for other in (copy.deepcopy(scaler), pickle.loads(pickle.dumps(scaler))):
        kit.train(*kit.make(), kit.batches(1, [(0, [0], kit.BACKWARD)]), scaler=other)
        assert other.get_scale() == 2.0**15
    assert (scaler.get_scale(), watching.step) == (2.0**16, 0)
