"""A PyTorch loop under a monitor: what reaches the weights, and what is left as it was."""

import copy
import gc
import io
import math
import weakref

import pytest

import arraycheck as ac

from support.accelerators import counting
from support.origins import failure

pytestmark = pytest.mark.needs("torch")


@pytest.mark.parametrize("loop", [{}, {"accumulate": 3, "clip": 0.1}], ids=["plain", "clipped"])
@pytest.mark.parametrize("with_steps", [False, True])
def test_a_healthy_run_is_the_same_bit_for_bit(torch, kit, monitor, loop, with_steps, tmp_path):
    plain = kit.make(norm=True)
    kit.train(*plain, kit.batches(12), **loop)
    drawn = torch.rand(())

    watched = kit.make(norm=True)
    watching = monitor(*watched, every=2)
    with ac.options(output_dir=tmp_path):
        loader = kit.batches(12)
        kit.train(*watched, watching.steps(loader) if with_steps else loader, **loop)
    kit.assert_same(kit.state_of(*watched), kit.state_of(*plain))
    assert torch.rand(()) == drawn
    assert (watching.alerts, watching.step) == ([], 12 // loop.get("accumulate", 1))


@pytest.mark.parametrize("control", [-1.0, 0.0], ids=["forward", "backward"])
@pytest.mark.parametrize("with_steps", [False, True])
def test_a_failure_is_raised_with_everything_as_it_was(kit, monitor, control, with_steps):
    expected = kit.make(norm=True)
    kit.train(*expected, kit.batches(3), clip=1.0)

    job, loader = kit.make(norm=True), kit.batches(6, [(3, [2], control)])
    watching = monitor(*job)
    error = failure(kit.train, *job, watching.steps(loader) if with_steps else loader, clip=1.0)
    assert (error.step, error.rank, error.stats.ok) == (3, None, False)
    assert [(alert.kind, alert.step) for alert in watching.alerts] == [("non-finite", 3)]
    assert error.origin == watching.alerts[0].origin
    kit.assert_same(kit.state_of(*job), kit.state_of(*expected))


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_is_as_if_its_batch_had_been_left_out(torch, kit, monitor, fused):
    def job():
        model = kit.make(norm=True)[0]
        model.dropout.p = 0.0
        return model, torch.optim.AdamW(model.parameters(), 1e-2, fused=fused)

    expected, watched = job(), job()
    kit.train(*expected, [b for i, b in enumerate(kit.batches(8)) if i not in (2, 3, 6)])
    watching = monitor(*watched, on_failure="skip")
    faults = [(2, [0], kit.FORWARD), (3, [1], kit.BACKWARD), (6, [1], kit.BACKWARD)]
    kit.train(*watched, watching.steps(kit.batches(8, faults)))
    kit.assert_same(kit.state_of(*watched), kit.state_of(*expected))
    assert ([alert.step for alert in watching.alerts], watching.skipped) == ([2, 3, 6], 3)
    assert watching.step == 8


def test_the_second_run_leaves_no_trace_in_the_schedule_or_the_random_numbers(torch, kit, monitor):
    ends = []
    for with_steps in (False, True):
        model, optimizer = job = kit.make(norm=True)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        schedule = torch.optim.lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [3])
        watching = monitor(model, optimizer, on_failure="skip")
        loader = kit.batches(12, [(4, [0], kit.BACKWARD)])
        loader = watching.steps(loader) if with_steps else loader
        kit.train(*job, loader, accumulate=2, after=schedule.step)
        assert (watching.alerts[0].origin is not None) == with_steps
        ends.append([kit.state_of(*job), schedule.state_dict(), torch.get_rng_state()])
    kit.assert_same(*ends)


def test_a_run_that_only_skips_is_stopped(kit, monitor):
    job = kit.make()
    watching = monitor(*job, on_failure="skip")
    loader = kit.batches(80, [(number, [1], kit.FORWARD) for number in range(5, 80)])
    error = failure(kit.train, *job, watching.steps(loader))
    assert "the last 50 steps were all skipped" in str(error)
    assert (error.step, error.origin.lineno, watching.skipped) == (54, kit.GATE_LINE, 50)


def test_a_loss_that_is_nan_with_finite_gradients(torch, monitor):
    model = torch.nn.Linear(3, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    monitor(model, optimizer)
    no_labels = torch.full((2,), -100)
    torch.nn.functional.cross_entropy(model(torch.ones(2, 3)), no_labels).backward()
    assert ac.all_finite(model.weight.grad)
    error = failure(optimizer.step)
    assert "the loss is NaN" in str(error)
    assert "the loss function is the likeliest cause" in str(error)
    assert not optimizer.state


@pytest.mark.parametrize("healthy_steps", [0, 3])
def test_a_write_through_data_after_the_backward_pass(kit, monitor, healthy_steps):
    model, optimizer = kit.make()
    watching = monitor(model, optimizer)
    kit.train(model, optimizer, kit.batches(healthy_steps))
    kit.loss_of(model, kit.batches(1)[0]).backward()
    model.stem.bias.grad.data[3] = math.inf
    assert failure(optimizer.step).stats.first_bad == (3,)
    assert watching.alerts[0].name == "stem.bias"


def test_an_inf_that_clipping_by_value_hides(torch, monitor):
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], 0.1)
    monitor(optimizer=optimizer)
    weight.sqrt().sum().backward()
    torch.nn.utils.clip_grad_value_([weight], 1.0)
    assert "the gradient of parameter 0 holds Inf" in str(failure(optimizer.step))


def test_huge_gradients_are_not_taken_for_infinite(torch, monitor):
    weight = torch.nn.Parameter(torch.zeros(4))
    optimizer = torch.optim.SGD([weight], 1e-38)
    watching = monitor(optimizer=optimizer)
    (weight * 3e38).sum().backward()
    optimizer.step()
    assert (watching.alerts, round(weight[0].item())) == ([], -3)


def test_sparse_and_complex_gradients(torch, monitor):
    table, phases = torch.nn.Embedding(9, 2, sparse=True), torch.nn.Parameter(torch.ones(2) * 1j)
    optimizer = torch.optim.SGD([table.weight, phases], 0.1)
    watching = monitor(table, optimizer, on_failure="skip")
    for factor in (1.0, math.inf):
        rows = table(torch.tensor([1, 1, 4]))
        rows.register_hook(lambda gradient, factor=factor: gradient * factor)
        (rows.sum() + phases.abs().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [(alert.step, alert.name) for alert in watching.alerts] == [(1, "weight")]


def test_several_optimizers_make_a_whole_step_or_none(torch, kit, monitor):
    model, _ = kit.make()
    first = torch.optim.Adam(model.head.parameters())  # its gradients stay finite
    optimizers = [first, torch.optim.SGD([*model.stem.parameters(), model.gate.gain], 0.1)]
    watching = monitor(model, optimizers, on_failure="skip")
    kit.train(model, optimizers, watching.steps(kit.batches(2)))
    before = kit.state_of(model, optimizers)
    kit.train(model, optimizers, watching.steps(kit.batches(1, [(0, [5], kit.BACKWARD)])))
    kit.assert_same(kit.state_of(model, optimizers), before)
    [alert] = watching.alerts
    kit.assert_gate(alert, 2, "backward", [5])
    assert (watching.step, watching.skipped) == (3, 1)


def test_optimizers_that_take_turns(torch, kit, monitor):
    generator, critic = kit.make()[0], torch.nn.Linear(1, 1)
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
    logged = []
    models = {"generator": generator, "critic": critic}
    watching = monitor(models, optimizers, log=lambda scalars, _: logged.append(scalars))

    def train():
        for batch in watching.steps(kit.batches(4, [(2, [7], kit.BACKWARD)])):
            fake = generator(batch["x"], batch["control"])[:, None]
            for optimizer, made, sign in zip(
                optimizers, (fake.detach(), fake), (1, -1), strict=True
            ):
                optimizer.zero_grad()
                (sign * critic(made).mean()).backward()
                optimizer.step()

    assert "Another optimizer had made its own already" in str(failure(train))
    kit.assert_gate(watching.alerts[0], 2, "backward", [7])
    assert watching.alerts[0].name == "generator.gate"
    assert {"loss", "loss_1", "grad_norm", "grad_norm_1"} < {key[11:] for key in logged[1]}
    assert ac.all_finite(models)


def test_a_closure_that_fails_midway_through_lbfgs(torch, monitor):
    weight = torch.nn.Parameter(torch.tensor([3.0, 2.0]))
    optimizer, calls = torch.optim.LBFGS([weight], max_iter=3, lr=0.1), []
    watching = monitor(optimizer=optimizer, on_failure="skip")

    def closure():
        calls.append(None)
        optimizer.zero_grad()
        loss = weight.pow(4).sum() * (math.nan if len(calls) == 5 else 1)
        loss.backward()
        return loss

    optimizer.step(closure)
    before = weight.detach().clone(), copy.deepcopy(optimizer.state_dict()["state"][0])
    optimizer.step(closure=closure)
    assert torch.equal(weight, before[0])
    assert optimizer.state[weight]["n_iter"] == before[1]["n_iter"]
    optimizer.step(closure)
    assert (weight.abs() < before[0]).all()
    assert ([alert.step for alert in watching.alerts], watching.step) == ([1], 3)


def test_a_subclass_that_calls_its_base_class_makes_one_step(torch, kit, monitor):
    class Wrapped(torch.optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    model, _ = kit.make()
    optimizer = Wrapped(model.parameters())
    watching = monitor(model, optimizer, on_failure="skip")
    kit.train(model, optimizer, kit.batches(4, [(1, [0], kit.FORWARD)]))
    assert (watching.step, watching.skipped, ac.all_finite(model)) == (4, 1, True)


def test_gradients_that_the_loop_throws_away_are_no_failure(kit, monitor):
    model, optimizer = kit.make()
    watching = monitor(model, optimizer)
    for batch in watching.steps(kit.batches(4, [(1, [0], kit.FORWARD)])):
        loss = kit.loss_of(model, batch)
        loss.backward()
        if loss.isfinite():
            optimizer.step()
        optimizer.zero_grad()
    assert (watching.alerts, watching.step) == ([], 3)


def test_another_model_s_loss_is_not_ours(kit, monitor):
    ours, other = kit.make(), kit.make()[0]
    watching = monitor(*ours)
    kit.loss_of(other, kit.batches(1, [(0, [0], kit.FORWARD)])[0]).backward()
    kit.train(*ours, kit.batches(1))
    assert watching.alerts == []


def test_a_model_alone_finds_its_optimizer(kit, monitor):
    model, optimizer = kit.make()
    monitor(model)
    kit.train(*kit.make(), kit.batches(2, [(0, [0], kit.FORWARD)]))  # another's
    error = failure(kit.train, model, optimizer, kit.batches(4, [(2, [0], kit.FORWARD)]))
    assert (error.step, ac.all_finite(model)) == (2, True)


def test_observe_adds_to_the_step_before_or_after_its_update(torch, kit, monitor):
    model, optimizer = kit.make()
    logged = {}
    log = lambda scalars, step: logged.setdefault(step, {}).update(scalars)  # noqa: E731
    watching = monitor(model, optimizer, on_failure="skip", log=log)
    for step, batch in enumerate(kit.batches(5, [(1, [0], kit.FORWARD)])):
        loss = kit.loss_of(model, batch)
        watching.observe(kl=math.nan if step == 3 else step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        watching.observe(loss=loss, accuracy=step / 10)
    assert [(alert.step, alert.name) for alert in watching.alerts] == [(1, "gate"), (3, "kl")]
    assert (logged[4]["arraycheck/kl"], logged[4]["arraycheck/accuracy"]) == (4, 0.4)
    assert watching.step == 5


def test_closing_removes_every_hook(torch, kit):
    model, optimizer = kit.make()
    scaler, backward = torch.amp.GradScaler("cpu"), torch.autograd.backward
    with ac.monitor(model, optimizer, scaler=scaler, every=1) as watching:
        kit.train(model, optimizer, watching.steps(kit.batches(2)), scaler=scaler)
    tables = [vars(x) for x in (*model.modules(), optimizer)]
    assert not any(table[key] for table in tables for key in table if "hooks" in key)
    assert (torch.autograd.backward, "step" in vars(scaler)) == (backward, False)
    kit.train(model, optimizer, kit.batches(1, [(0, [0], kit.FORWARD)]))
    with pytest.raises(ValueError, match="has been closed"):
        watching.observe(loss=1.0)


def test_a_monitor_lives_as_long_as_its_optimizer(torch, kit):
    backward, (model, optimizer) = torch.autograd.backward, kit.make()
    ac.monitor(model, optimizer)
    gc.collect()
    assert failure(kit.train, model, optimizer, kit.batches(1, [(0, [0], kit.FORWARD)])).step == 0
    gone = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert (gone(), torch.autograd.backward) == (None, backward)


def test_a_copy_or_a_pickle_of_the_model_is_not_monitored(torch, kit, monitor):
    model, optimizer = kit.make()
    monitor(model, optimizer)
    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"arraycheck" not in saved.getvalue()
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
    ):
        unwatched = torch.optim.SGD(other.parameters())
        kit.train(other, unwatched, kit.batches(1, [(0, [0], kit.FORWARD)]))
        assert not ac.all_finite(other)


def test_at_level_off_it_adds_no_hook(torch, kit, monitor):
    backward, job = torch.autograd.backward, kit.make()
    with ac.options(level="off"):
        watching = monitor(*job)
    kit.train(*job, watching.steps(kit.batches(2, [(0, [0], kit.FORWARD)])))
    assert (torch.autograd.backward, watching.alerts) == (backward, [])


@pytest.mark.parametrize("every", [1, 10], ids=["sampled", "unsampled"])
def test_launches_do_not_grow_with_the_model_and_there_is_one_wait(
    torch, monitor, monkeypatch, every
):
    monkeypatch.setenv("ARRAYCHECK_KERNEL", "torch")

    def cost(layers, is_monitored):
        pairs = [(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)) for _ in range(layers)]
        model = torch.nn.Sequential(*(layer for pair in pairs for layer in pair))
        optimizer = torch.optim.SGD(model.parameters(), foreach=True)
        if is_monitored:
            monitor(model, optimizer, every=every)
        for _ in range(2):
            with counting(torch, monkeypatch) as counts:
                for _ in range(2):
                    model(torch.randn(3, 4)).sum().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
                optimizer.step()
                optimizer.zero_grad()
        return len(counts.launches), counts.waits

    added = []
    for layers in (2, 20):
        plain, monitored = cost(layers, False), cost(layers, True)
        added.append((monitored[0] - plain[0], monitored[1] - plain[1]))
    assert added[0] == added[1]
    assert added[0][1] == 1


def test_wrong_arguments(torch, kit):
    model, optimizer = kit.make()
    for arguments, words in [
        ({"model": optimizer}, "the model comes first"),
        ({"model": {"w": torch.ones(2)}}, "not a Tensor; for any other library"),
        ({"model": model, "optimizer": "adam"}, "not a str"),
        ({"model": model, "scaler": 1024.0}, "scaler must be a torch.amp.GradScaler"),
        ({"optimizer": []}, "nothing to attach to"),
    ]:
        with pytest.raises(TypeError, match=words):
            ac.monitor(**arguments)


def test_observe_with_a_model_alone_does_not_keep_it_from_finding_the_optimizer(kit, monitor):
    model, optimizer = kit.make()
    watching = monitor(model, on_failure="skip")
    for batch in kit.batches(4, [(2, [0], kit.BACKWARD)]):
        loss = kit.loss_of(model, batch)
        watching.observe(loss=loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert ([alert.step for alert in watching.alerts], watching.step) == ([2], 4)
