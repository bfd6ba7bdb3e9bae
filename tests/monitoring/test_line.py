"""What a monitor says of a failed step: the micro-batch, the rows, the module and the line."""

import math

import pytest

import arraycheck as ac

from support.origins import expect, expect_input, failure
from support.process import run_python

pytestmark = pytest.mark.needs("torch")
PHASES = [(-1.0, "forward"), (0.0, "backward")]


@pytest.mark.parametrize(("control", "phase"), PHASES)
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
def test_with_accumulation_and_clipping(kit, monitor, control, phase, reentrant):
    job = kit.make(reentrant=reentrant)
    watching = monitor(*job)
    loader = watching.steps(kit.batches(12, [(7, [2, 6], control)]))
    error = failure(kit.train, *job, loader, accumulate=3, clip=1.0)
    [alert] = watching.alerts
    kit.assert_gate(alert, 2, phase, [2, 6], micro_batch=1)
    assert "micro-batch 1 of 3 (counted from 0), rows 2, 6 of the batch, module gate." in str(error)
    assert repr(error.origin) in str(error)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("given", ["wrapper", "inner", "in place"])
def test_under_torch_compile_the_graphs_are_the_same(torch, kit, monitor, given):
    def compiled(is_monitored):
        torch.compiler.reset()
        graphs, (inner, optimizer) = [], kit.make()

        def backend(graph, inputs):
            graphs.append([str(node.target) for node in graph.graph.nodes])
            return graph.forward

        model = torch.compile(inner, backend=backend, fullgraph=True)
        if given == "in place":
            model = inner
            model.compile(backend=backend, fullgraph=True)
        if not is_monitored:
            kit.train(model, optimizer, kit.batches(5))
            return graphs
        watching = monitor(
            model if given == "wrapper" else inner, optimizer, on_failure="skip", every=2
        )
        kit.train(model, optimizer, watching.steps(kit.batches(6, [(3, [4], kit.BACKWARD)])))
        kit.assert_gate(watching.alerts[0], 3, "backward", [4])
        assert watching.alerts[0].name == "gate"
        return graphs

    assert compiled(True) == compiled(False) != []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_whole_step_that_is_compiled(torch, kit, monitor, monkeypatch):
    # The engine of --as-accelerator is written in Python, and the compiler would try to trace it.
    engine = torch.autograd.graph._engine_run_backward
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", engine)
    model, optimizer = kit.make()
    watching = monitor(model, optimizer, on_failure="skip")

    @torch.compile(backend="aot_eager")
    def step(x, control, y):
        (model(x, control) - y).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for batch in watching.steps(kit.batches(4, [(2, [1], kit.FORWARD)])):
        step(**batch)
    kit.assert_gate(watching.alerts[0], 2, "forward", [1])
    assert (watching.step, watching.skipped, ac.all_finite(model)) == (4, 1, True)


def test_without_steps_a_loss_that_failed_in_the_model_still_has_its_line(kit, monitor):
    job = kit.make()
    watching = monitor(*job)
    failure(kit.train, *job, kit.batches(6, [(5, [3], kit.FORWARD)]), accumulate=2)
    kit.assert_gate(watching.alerts[0], 2, "forward", [3], micro_batch=1)


def test_without_steps_the_first_gradient_is_named_though_clipping_spreads_it(torch, monitor):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.third, self.first, self.second = (torch.nn.Linear(2, 2, bias=False) for _ in "123")

        def forward(self, x, factor):
            return self.third((self.second(self.first(x)).abs() * factor).sqrt())

    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    watching = monitor(model, optimizer, on_failure="skip")
    for factor in (1, 1, 1, 0):
        optimizer.zero_grad()
        model(torch.ones(1, 2), factor).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    [alert] = watching.alerts
    assert (alert.step, alert.name, alert.origin) == (3, "second.weight", None)
    assert "For the line, take the batches from monitor.steps(loader)" in alert.message


def test_a_nan_in_the_batch_is_blamed_on_it_and_kept(kit, monitor, tmp_path):
    job, loader = kit.make(), kit.batches(4)
    loader[3]["x"][[1, 5], 2] = math.nan
    watching = monitor(*job)
    with ac.options(dump_dir=tmp_path):
        error = failure(kit.train, *job, watching.steps(loader), accumulate=2)
    expect_input(error.origin, "batch.x", (1, 2))
    assert (watching.alerts[0].name, watching.alerts[0].rows) == ("batch.x", (1, 5))
    [file] = tmp_path.glob("*-step1-batch.safetensors")
    assert str(file) in str(error)
    saved = ac.load(file)
    assert sorted(saved) == ["batch.control", "batch.x", "batch.y"]
    assert ac.stats(saved["batch.x"]).num_nan == 2


def test_the_same_random_numbers_are_drawn(torch, monitor):
    import random

    import numpy as np

    weight = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], 0.0)
    watching, draws = monitor(optimizer=optimizer, on_failure="skip"), []
    for batch in watching.steps([1.0, -1.0, 1.0]):
        draws.append((torch.rand(()).item(), np.random.rand(), random.random()))
        (weight * batch).log().backward()  # ORIGIN
        optimizer.step()
        optimizer.zero_grad()
    assert draws[1] == draws[2]
    assert len(set(draws)) == 3
    expect(watching.alerts[0].origin)


def test_a_step_that_passes_the_second_time(kit, monitor):
    model, optimizer = kit.make()
    flips = iter([1.0, 1.0, math.nan])
    model.stem.register_forward_hook(lambda module, args, output: output * next(flips, 1.0))
    watching = monitor(model, optimizer)
    error = failure(kit.train, model, optimizer, watching.steps(kit.batches(4)))
    assert (error.step, error.origin) == (2, None)
    assert "passed when it was run again" in str(error)
    assert "hardware or a race" in str(error)


def test_code_between_the_backward_pass_and_the_update(kit, monitor):
    model, optimizer = kit.make()
    watching = monitor(model, optimizer)

    def train():
        for batch in watching.steps(kit.batches(1)):
            (kit.loss_of(model, batch) * 0).backward()
            model.stem.bias.grad /= model.stem.bias.grad.norm()  # ORIGIN
            optimizer.step()

    error = failure(train)
    expect(error.origin)
    assert "They were finite after the backward pass" in str(error)


def test_weights_that_the_last_update_spoilt(torch, monitor):
    model = torch.nn.Linear(2, 1).half()
    optimizer = torch.optim.Adam(model.parameters())  # its eps is 0 in float16
    watching = monitor(model, optimizer)

    def train():
        for x in watching.steps([torch.zeros(1, 2).half()] * 3):
            model(x).sum().backward()
            optimizer.step()

    assert "the parameter weight already holds NaN" in str(failure(train))


@pytest.mark.parametrize("layout", ["sequence first", "flattened", "transposed"])
def test_rows_are_followed_through_layouts_whose_sizes_are_all_equal(torch, monitor, layout):
    linear = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(linear.parameters())
    watching, x = monitor(linear, optimizer, on_failure="skip"), torch.ones(4, 4, 4)
    x[3, 1] = -1
    change = {
        "sequence first": lambda x: x.transpose(0, 1).contiguous().flatten(0, 1),
        "flattened": lambda x: x.flatten(0, 1) @ torch.eye(4),
        "transposed": lambda x: torch.eye(4) @ x.amin(1).T,
    }[layout]
    for batch in watching.steps([x]):
        linear(change(batch).log()).sum().backward()
        optimizer.step()
    assert watching.alerts[0].rows == (3,)


@pytest.mark.parametrize("cause", ["weight", "sum over the batch", "shuffle"])
def test_no_row_is_blamed_for_what_is_not_a_row_s(torch, monitor, cause):
    linear = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(linear.parameters())
    watching, x = monitor(linear, optimizer, on_failure="skip"), torch.ones(4, 4)
    x[0, 2] = -9
    bad = {
        "weight": lambda x: (linear.weight * 0 + torch.eye(4) - 0.5).log(),
        "sum over the batch": lambda x: (x.T @ x.abs()).log() + x.sum(0).log(),
        "shuffle": lambda x: x[torch.tensor([1, 0, 3, 2])].log(),
    }[cause]
    for batch in watching.steps([x]):
        linear(batch + bad(batch)).sum().backward()
        optimizer.step()
    assert watching.alerts[0].origin.op == "log"
    assert watching.alerts[0].rows is None


def test_track_runs_a_function_and_not_the_loop_again(kit, monitor):
    model, optimizer = kit.make()
    watching, seen = monitor(model, optimizer, on_failure="skip"), 0
    for batch in kit.batches(3, [(1, [0], kit.BACKWARD)]):
        watching.track(batch, lambda again: kit.loss_of(model, again).backward())
        kit.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += 1
    kit.assert_gate(watching.alerts[0], 1, "backward", [0])
    assert (seen, watching.step) == (3, 3)


@pytest.mark.parametrize("runs", [2, 3], ids=["before the second run", "during it"])
def test_a_loop_that_is_left_still_raises_and_takes_the_tape_off(torch, kit, runs):
    model, optimizer = kit.make()

    def train():
        with ac.monitor(model, optimizer) as watching:
            for number, batch in enumerate(watching.steps(kit.batches(4, [(1, [0], 0.0)])), 1):
                kit.train(model, optimizer, [batch])
                if number == runs:
                    break

    error = failure(train)
    assert (error.step, error.origin is not None) == (1, runs == 3)
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_failure_that_was_never_raised_fails_the_process():
    done = run_python(
        """
        import torch, arraycheck as ac
        weight = torch.nn.Parameter(torch.zeros(()))
        optimizer = torch.optim.SGD([weight])
        for _ in ac.monitor(optimizer=optimizer).steps(range(9)):
            weight.log().backward()
            optimizer.step()
            break
        """,
        check=False,
    )
    assert done.returncode == 1
    assert "step 0: the loss is Inf" in done.stderr


def test_a_state_that_the_loop_carries_is_not_blamed_for_what_the_failure_left_in_it(
    torch, monitor
):
    class Cell(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2))

        def forward(self, x, state):
            logs = x.log()  # ORIGIN
            return state + logs * self.weight

    cell, state = Cell(), torch.zeros(3, 2)
    optimizer = torch.optim.SGD(cell.parameters())
    watching = monitor(cell, optimizer, on_failure="skip")
    for x in watching.steps([torch.ones(3, 2), torch.tensor([[1.0, 1], [1, 1], [-1, 1]])]):
        state = cell(x, state.detach().flip(0))
        state.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    expect(watching.alerts[0].origin)
    assert watching.alerts[0].rows == (2,)


def test_losses_that_are_summed_before_one_backward_pass(kit, monitor):
    model, optimizer = kit.make()
    watching, losses = monitor(model, optimizer, on_failure="skip"), []
    for batch in watching.steps(kit.batches(4, [(2, [5], kit.FORWARD)])):
        losses.append(kit.loss_of(model, batch))
        if len(losses) == 2:
            (losses.pop() + losses.pop()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert watching.alerts[0].origin.lineno == kit.GATE_LINE


def test_an_update_after_the_loop_has_ended_is_raised_at_once(kit, monitor):
    model, optimizer = kit.make()
    watching = monitor(model, optimizer)
    for batch in watching.steps(kit.batches(3, [(1, [5], kit.FORWARD)])):
        kit.loss_of(model, batch).backward()
    failure(optimizer.step)
    kit.assert_gate(watching.alerts[0], 0, "forward", [5], micro_batch=1)


def test_two_loaders_are_never_given_each_other_s_batches(kit, monitor):
    model, optimizer = kit.make()
    watching = monitor(model, optimizer, on_failure="skip")
    loaders = watching.steps("abc"), watching.steps(kit.batches(3, [(1, [5], kit.FORWARD)]))
    letters = ""
    for letter, batch in zip(*loaders, strict=True):
        kit.train(model, optimizer, [batch])
        letters += letter
    assert (letters, watching.skipped) == ("abc", 1)


def test_batches_past_the_limit_are_let_go(torch, kit, monitor):
    job, loader = kit.make(), kit.batches(3, [(0, [1], kit.BACKWARD)])
    watching, large = monitor(*job), torch.zeros(1).expand(1 << 26)
    pairs = watching.steps([(batch, large) for batch in loader])
    error = failure(kit.train, *job, (batch for batch, _ in pairs), accumulate=3)
    assert "too large to keep" in str(error)
    assert "passed" not in str(error)
