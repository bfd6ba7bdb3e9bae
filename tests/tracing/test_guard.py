"""`guard`."""

import random

import numpy as np
import pytest

import arraycheck as ac

from support.origins import cannot_replay, expect, expect_input, failure, marked_line
from support.process import run_python

NAN = float("nan")


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def test_a_healthy_call_is_made_once_with_its_own_arguments():
    calls, x = [], np.ones(2)
    assert ac.guard(lambda y: calls.append(y) or y)(x) is x
    assert len(calls) == 1
    assert calls[0] is x


def test_a_failure_has_its_origin_and_the_result_s_statistics():
    @ac.guard(allow="-inf")
    def f(x, *, shift):
        return {"logs": np.log(x), "roots": np.sqrt(x - shift)}  # ORIGIN

    error = failure(f, np.array([0.0, 4.0]), shift=1)
    assert expect(error.origin).op == "sqrt"
    assert error.stats.leaves["roots"].first_bad == (0,)
    assert failure(ac.guard(np.log, replay=False), -np.ones(1)).origin is None
    assert failure(ac.check, NAN).origin is None


def test_below_abort_it_logs_and_replays_only_so_often(tmp_path, caplog):
    def f(x):
        return np.log(x)  # ORIGIN

    with ac.options(output_dir=tmp_path):
        guarded = ac.guard(f, level="report")
        assert all(np.isnan(guarded(-np.ones(1))) for _ in range(12))
    records = ac.read_log(tmp_path)
    assert [record.op for record in records] == ["log"] * 10 + ["f"] * 2
    assert records[0].lineno == marked_line()
    assert caplog.text.count("NaN: log of -1") == 10
    assert "logged without a replay" in caplog.text


def test_off_and_outside_the_window_nothing_is_checked():
    assert np.isnan(ac.guard(np.log, level="off")(-1.0))
    with ac.options(steps=(5, 6)):
        assert np.isnan(ac.guard(np.log)(-1.0))


def test_random_state_is_restored_for_the_replay_and_after_it():
    captured = np.random.default_rng(1)

    def f(x, rng):
        noise = np.random.rand(50) + rng.random(50) + captured.random(50) + random.random()
        return np.sqrt(x * noise - 2)  # ORIGIN

    def run(function):
        np.random.seed(0)
        random.seed(0)
        captured.bit_generator.state = np.random.default_rng(1).bit_generator.state
        rng = np.random.default_rng(2)
        return function(np.ones(50), rng), (np.random.rand(), random.random(), rng.random())

    plain, after = run(f)
    error, after_guard = run(lambda *args: failure(ac.guard(f), *args))
    assert expect(error.origin).index == ac.stats(plain).first_bad
    assert after_guard == after


@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_function_that_wrote_to_its_input(size, hidden):
    def f(x):
        y = x.view(np.ndarray) if hidden else x
        np.log(y, out=y)
        return x * 2

    x = np.full(size, 0.5)
    x[0] = -1
    cannot_replay(failure(ac.guard(f), x), "writes to")
    assert x[1] == np.log(0.5)
    assert x.flags.writeable


def test_what_it_only_rebound_is_put_back_for_the_replay():
    state, batches, losses = {"w": np.ones(1)}, [np.ones(1), np.full(1, 5.0)], []

    def step():
        state["w"] = np.sqrt(state["w"] - batches.pop())  # ORIGIN
        losses.append(state["w"].sum())
        return state["w"]

    assert expect(failure(ac.guard(step)).origin).reason == "sqrt of -4"
    assert (len(batches), len(losses), np.isnan(state["w"][0])) == (1, 1, True)


def test_a_replay_that_differs_or_raises(tmp_path):
    for name, text in {"a": "-1", "b": "1", "c": "-1"}.items():
        (tmp_path / name).write_text(text)

    def f():
        file = next(iter(sorted(tmp_path.iterdir())))
        x = np.array([float(file.read_text())])
        file.unlink()
        return np.log(x)

    cannot_replay(failure(ac.guard(f)), "another result")
    cannot_replay(failure(ac.guard(f)), "StopIteration")


def test_the_replay_ends_at_a_check_that_failed_inside(tmp_path, caplog):
    def f(x):
        decoy = np.sqrt(x)
        ac.check(decoy, level="report")
        y = np.log(x)  # ORIGIN
        ac.probe(y.sum(), "hidden")
        (tmp_path / "checkpoint").touch()
        return decoy

    error = failure(ac.guard(f), -np.ones(1))
    assert error.stats.name == "hidden"
    expect(error.origin)
    assert not any(tmp_path.iterdir())
    assert len(caplog.records) == 1


@pytest.mark.needs("torch")
def test_a_probe_of_a_gradient_before_the_update_gets_an_origin(torch):
    w = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.1)

    def step():
        loss = ac.probe(w).sqrt().sum()  # ORIGIN
        loss.backward()
        optimizer.step()
        return loss

    expect(failure(ac.guard(step)).origin, "backward")
    assert w.tolist() == [0, 0]


def test_a_function_with_nothing_to_check_is_refused():
    with pytest.raises(TypeError, match="returned None"):
        ac.guard(lambda: None)()


PROGRAM = """
import sys, glob, numpy as np, arraycheck as ac
{setup}
@ac.guard
def step(state, x, scale, key):
    return xp.log(state["w"] * x * scale + noise(key))
args = {{"w": xp.ones(40)}}, xp.ones(40) * {fill}, 2.0, key
if {replay}:
    origin = step.replay(*glob.glob("{folder}/*arguments*"), *args)
else:
    try:
        with ac.options(dump_dir="{folder}"), np.errstate(all="ignore"):
            step(*args)
    except ac.NonFiniteError as error:
        origin = error.origin
        assert "the arguments are saved in" in str(error)
print(origin.lineno, origin.index, origin.reason, origin.exact)
"""
SETUPS = {
    "numpy": "xp = np; key = np.random.default_rng(); noise = lambda key: key.normal(size=40)",
    "torch": "import torch as xp; xp.seed(); key = None; noise = lambda _: xp.randn(40)",
    "jax": "import jax, os, jax.numpy as xp; key = jax.random.key(os.getpid())\n"
    "noise = lambda key: jax.random.normal(key, (40,))",
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.needs(n)) for n in SETUPS])
def test_the_arguments_replay_in_another_process(name, tmp_path):
    first, second = (
        run_python(PROGRAM.format(setup=SETUPS[name], folder=tmp_path, fill=fill, replay=replay))
        for fill, replay in [(0.01, False), (100, True)]
    )
    assert first.stdout.endswith("True\n")
    assert second.stdout == first.stdout


def test_saved_arguments_must_fit(tmp_path):
    guarded = ac.guard(lambda x, n: np.log(x["a"] - n))
    with ac.options(dump_dir=tmp_path):
        failure(guarded, {"a": np.ones(1)}, 2)
    (file,) = tmp_path.glob("*arguments*")
    assert ac.load(file)["x.a"].tolist() == [1]
    with pytest.raises(ValueError, match=r"no array 'x\.b'; it holds .*x\.a"):
        guarded.replay(file, {"b": np.ones(1)}, 2)
    with pytest.raises(ValueError, match="had n=2, not 3"):
        guarded.replay(file, {"a": np.ones(1)}, 3)


@pytest.mark.needs("jax")
@pytest.mark.parametrize("healthy_calls", [0, 2])
def test_donated_buffers(jax, healthy_calls):
    def update(state, key, x):
        w = state["w"] + jax.numpy.log(x)  # ORIGIN
        return {"w": w}, jax.random.split(key)[0]

    step = jax.jit(update, donate_argnums=(0, 1))
    guarded = ac.guard(lambda pair, x: step(*pair, x))
    pair = {"w": jax.numpy.ones(2)}, jax.random.key(0)
    for _ in range(healthy_calls):
        old, pair = pair, guarded(pair, 1.0)
        assert old[0]["w"].is_deleted()
    expect(failure(guarded, pair, -1.0).origin)


@pytest.mark.needs("jax")
@pytest.mark.parametrize("devices", [1, 4])
def test_a_check_in_jitted_code_comes_out_clean_and_once(jax, devices):
    @jax.jit
    def f(x):
        y = jax.numpy.log(x)  # ORIGIN
        return ac.probe(y, "hidden").sum()

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], "d"), jax.P("d"))
    x = jax.device_put(np.arange(4.0), sharding)
    error = failure(ac.guard(f), x)
    assert (error.stats.name, error.stats.num_neginf) == ("hidden", 1)
    assert "INTERNAL" not in str(error)
    expect(error.origin)
    ac.flush()
    assert ac.guard(f)(x + 1) > 0


@pytest.mark.needs("jax")
def test_under_jit_it_is_a_check(jax):
    f = jax.jit(ac.guard(jax.numpy.log))
    assert f(1.0) == 0
    assert "op=log" in str(failure(ac.guard(f, replay=False), -1.0))


@pytest.mark.needs("torch")
def test_forward_and_backward_replay_and_leave_the_model_as_one_call_does(torch):
    def run(wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(2, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.ReLU()
        )

        def step(x):
            loss = model(x).sum() + x.log().sum()  # ORIGIN
            loss.backward()
            return loss

        result = wrap(step, torch.randn(4, 2))
        return result, [*model.buffers(), *(p.grad for p in model.parameters()), torch.rand(1)]

    _, plain = run(lambda step, x: step(x))
    error, guarded = run(lambda step, x: failure(ac.guard(step), x))
    expect(error.origin)
    assert all(map(torch.equal, plain, guarded))


@pytest.mark.needs("torch")
@pytest.mark.parametrize("through_data", [False, True])
def test_an_update_is_not_made_twice(torch, through_data):
    w = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.25)

    def step(x):
        loss = (w * x).sqrt().sum()
        loss.backward()
        w.data.sub_(0.25 * w.grad) if through_data else optimizer.step()
        return loss

    cannot_replay(failure(ac.guard(step), torch.tensor([4.0, -1.0])), "its input 'w'")
    assert w[0] == 0.75


@pytest.mark.needs("torch")
def test_a_write_that_only_the_first_call_made(torch):
    def f(x):
        if x.min() < 0:
            x.log_()
        return x * 2

    cannot_replay(failure(ac.guard(f), -torch.ones(1)), "its input 'x'")
    expect_input(failure(ac.guard(f), torch.tensor([NAN])).origin, "x", (0,))


@pytest.mark.needs("torch")
@pytest.mark.parametrize("how", ["data", "numpy", "hook"])
def test_updates_that_leave_the_version_as_it_is(torch, how):
    p = torch.nn.Parameter(torch.ones(1))
    p.register_post_accumulate_grad_hook(lambda p: p.data.sub_(1) is None or None)

    def f():
        if how == "data":
            p.data = p.data - 1
        elif how == "numpy":
            p.detach().numpy()[:] -= 1
        else:
            p.sum().backward()
        return (p + 0.5).sqrt() + p / p

    cannot_replay(failure(ac.guard(f)), "its input 'p'")
    assert p.item() == 0


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_is_stepped_once(torch):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def f(x):
        scheduler.step()
        return x.log()  # ORIGIN

    expect(failure(ac.guard(f), -torch.ones(1)).origin)
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (1, 0.5)


@pytest.mark.needs("jax")
@pytest.mark.parametrize("bad", range(3))
def test_a_jitted_function_that_fails_after_healthy_calls(jax, bad):
    @jax.jit
    def roots(xs):
        return [jax.numpy.sqrt(x).T for x in xs]  # ORIGIN

    guarded = ac.guard(roots)
    xs = [np.ones(shape, dtype) for shape, dtype in [((), "f4"), ((3, 5), "f2"), ((70_000,), "f4")]]
    for _ in range(2):
        guarded(xs)
    xs[bad].flat[-1] = -1
    assert expect(failure(guarded, xs).origin).op == "sqrt"
