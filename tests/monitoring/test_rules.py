"""The rules for spikes and growth, their state, and `observe` with NumPy."""

import gc
import json
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac

from support.origins import failure


def curve(steps=600, noise=0.05, seed=0):
    """A loss that falls, with noise."""
    random = np.random.default_rng(seed)
    return (1 + 3 * np.exp(-np.arange(steps) / 80)) * random.lognormal(0, noise, steps)


def alerts_of(watching, **series):
    for values in zip(*series.values(), strict=True):
        watching.observe(**dict(zip(series, values, strict=True)))
    return [(alert.kind, alert.step, alert.name) for alert in watching.alerts]


def test_a_spike_does_not_hide_the_next(monitor):
    loss = curve()
    loss[[300, 306, 340]] *= [1e6, 100, 2]
    assert alerts_of(monitor(), loss=loss) == [("spike", step, "loss") for step in (300, 306, 340)]


def test_one_event_is_one_alert(monitor):
    loss, norm = curve(), curve(seed=1)
    loss[300:312] *= 20
    norm[301:315] *= 500
    loss[330] *= 2
    assert alerts_of(monitor(), loss=loss, grad_norm=norm) == [
        ("spike", n, "loss") for n in (300, 330)
    ]


def test_a_new_level_is_one_alert_and_is_then_watched_in_turn(monitor):
    loss = curve()
    loss[300:] *= 10
    loss[345] *= 3
    assert [step for _, step, _ in alerts_of(monitor(), loss=loss)] == [300, 345]


def test_a_nan_does_not_spoil_the_steps_after_it(monitor):
    loss = curve()
    loss[[300, 305]] *= [math.nan, 5]
    found = alerts_of(monitor(on_failure="skip"), loss=loss)
    assert found == [("non-finite", 300, "loss"), ("spike", 305, "loss")]


def test_a_loss_that_falls_through_zero(monitor):
    loss = np.log(curve()) - 0.5
    loss[500] += 3
    assert alerts_of(monitor(), loss=loss) == [("spike", 500, "loss")]


@pytest.mark.parametrize(
    "loss",
    [np.ones(200), np.zeros(200), np.r_[np.zeros(150), 0.3, np.zeros(49)], curve(noise=1.0)],
    ids=["constant", "zero", "hinge", "noisy"],
)
def test_no_spike(monitor, loss):
    assert alerts_of(monitor(), loss=loss) == []


def test_the_norm_of_a_tree_of_gradients(monitor):
    grads = [{"w": np.full(4, size), "b": np.zeros(2)} for size in curve(200)]
    grads[150]["b"] += 100
    assert alerts_of(monitor(), grads=grads) == [("spike", 150, "grad_norm")]


@pytest.mark.parametrize("rate", [1.002, 1.01, 1.1])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.float8_e5m2])
def test_growth_is_one_alert_with_the_steps_that_are_left(monitor, rate, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    sizes = 40 * rate ** np.arange(int(math.log(limit / 40, rate)))
    watching = monitor()
    params = [{"steady": np.full(2, 3e4, dtype), "hot": np.array([1, -x], dtype)} for x in sizes]
    [(kind, step, name)] = alerts_of(watching, params=params)
    assert (kind, name) == ("growth", "params.hot")
    said = int(watching.alerts[0].message.split("in about ")[1].split()[0].replace(",", ""))
    assert said == pytest.approx(len(sizes) - step, rel=0.25)
    assert said > len(sizes) / 3


def test_one_huge_value_after_a_gentle_rise_is_no_growth(monitor):
    params = [np.float32([1e24 if step == 70 else 1.01**step]) for step in range(100)]
    assert alerts_of(monitor(), params=params) == []


def test_growth_in_float32(monitor):
    params = [np.float32([1.05**step]) for step in range(500)]
    assert [kind for kind, _, _ in alerts_of(monitor(), params=params)] == ["growth"]


@pytest.mark.parametrize(
    "size",
    [
        lambda step: 100 * (1 - math.exp(-step / 50)),
        lambda step: 500 if step < 200 else 5000,
        lambda step: 5000 if step == 200 else 500,
        lambda step: 1000 + step / 10,
    ],
    ids=["settles", "new level", "outlier", "far off"],
)
def test_no_growth(monitor, size):
    assert alerts_of(monitor(), params=[np.float16([size(step)]) for step in range(400)]) == []


def test_a_resumed_run_gives_the_alerts_of_an_unbroken_one(monitor):
    loss, params = curve(400), [np.float16([1.028**step]) for step in range(400)]
    loss[[198, 199, 200, 205]] *= 50
    whole = alerts_of(monitor(), loss=loss, params=params)
    first, second = monitor(), monitor()
    before = alerts_of(first, loss=loss[:200], params=params[:200])
    second.load_state_dict(json.loads(json.dumps(first.state_dict(), allow_nan=False)))
    after = alerts_of(second, loss=loss[200:], params=params[200:])
    assert (before + after, len(after)) == (whole, 2)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format": 2}, "newer arraycheck"), ({"spikes": {}}, "no 'series'"), ({"step": "x"}, "'x'")],
)
def test_a_wrong_state_is_refused_and_changes_nothing(monitor, change, words):
    watching = monitor()
    empty = watching.state_dict()
    watching.observe(loss=1.0)
    before = watching.state_dict()
    with pytest.raises(ValueError, match=words):
        watching.load_state_dict(empty | change)
    assert watching.state_dict() == before


def test_memory_is_flat(monitor):
    watching, grads = monitor(every=1), {"w": np.ones(3)}

    def memory_after(steps):
        for loss in curve(steps):
            watching.observe(loss=loss % 0.01 + 1, grads=grads)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        first = memory_after(600)  # by when every window is full
        assert memory_after(1000) - first < 8 * 1000
    finally:
        tracemalloc.stop()


def test_the_loss_is_blamed_before_the_gradients_and_those_before_the_weights(monitor):
    bad = {"w": np.array([0, math.inf])}
    error = failure(monitor().observe, params=bad, grads=bad, loss=np.float32("nan"))
    assert "step 0: loss is NaN, and 2 other arrays failed too" in str(error)
    error = failure(monitor().observe, params=bad, grads=bad, loss=1.0)
    assert (error.stats.name, error.stats.first_bad) == ("grads.w", (1,))


def test_the_batch_of_an_observed_step_is_kept(monitor, tmp_path):
    watching = monitor(on_failure="skip")
    with ac.options(dump_dir=tmp_path):
        for batch in watching.steps([np.ones(2), np.array([1, math.nan])]):
            watching.observe(loss=batch.mean())
    [file] = tmp_path.glob("*step1-batch*")
    assert math.isnan(ac.load(file)["batch"][1])


def test_steps_has_the_loader_s_length_and_epochs(monitor):
    steps = monitor().steps(range(3))
    assert (len(steps), list(steps), list(steps), next(steps), next(steps)) == (
        3,
        [0, 1, 2],
        [0, 1, 2],
        0,
        1,
    )
    assert not hasattr(monitor().steps(iter("ab")), "__len__")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ac.monitor(on_failure="ignore"), ValueError, "'raise' or 'skip'"),
        (lambda: ac.monitor(every=0), ValueError, "positive"),
        (lambda: ac.monitor(every=2.5), ValueError, "positive"),
        (lambda: ac.monitor(log="runs/"), TypeError, "output_dir"),
        (lambda: ac.monitor({"w": np.ones(2)}), TypeError, "any other library"),
        (lambda: ac.monitor().steps(100), TypeError, "iterable of batches"),
        (lambda: ac.monitor().observe(), TypeError, "no array"),
        (lambda: ac.monitor().observe(grads={}, loss=None), TypeError, "no array"),
        (lambda: ac.monitor().observe(state=object()), TypeError, "'state'"),
        (lambda: ac.monitor().track(1, print), TypeError, "guard"),
    ],
)
def test_wrong_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_stats_to_dict():
    s = ac.stats(
        {"w": np.longdouble([1, math.nan]), "n": np.uint64([2**63]), "x": object()},
        skip_unknown=True,
    )
    fields = s.to_dict()
    assert json.loads(json.dumps(fields))["leaves"]["w"]["first_bad"] == [1]
    assert (fields["num_nan"], fields["skipped"], fields["leaves"]["n"]["max"]) == (
        1,
        ("x",),
        2**63,
    )
    public = {name for name in dir(ac.Stats) if isinstance(getattr(ac.Stats, name), property)}
    assert set(fields) == {name for name in public if name[0] != "_"}
