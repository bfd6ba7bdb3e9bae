"""Loops that are less regular than one batch, one backward pass and one update."""

import itertools
import math

import pytest

import arraycheck as ac

from support.origins import failure

pytestmark = pytest.mark.needs("torch")


@pytest.mark.parametrize("is_given", [False, True])
def test_an_optimizer_that_replaces_the_first(torch, kit, monitor, is_given):
    model, first = kit.make()
    watching = monitor(model, first if is_given else None)
    kit.train(model, first, kit.batches(2))
    second = torch.optim.SGD(model.parameters())
    error = failure(kit.train, model, second, kit.batches(3, [(1, [0], kit.BACKWARD)]))
    assert (error.step, watching.step, ac.all_finite(model)) == (3, 4, True)


def test_the_body_never_sees_spoilt_buffers_after_an_update(kit, monitor):
    model, optimizer = kit.make(norm=True)
    loader, seen = monitor(model, optimizer).steps(kit.batches(3, [(1, [0], kit.FORWARD)])), []
    failure(kit.train, model, optimizer, loader, after=lambda: seen.append(ac.all_finite(model)))
    assert seen == [True] * 3


@pytest.mark.parametrize("steps", [1, 3], ids=["at closing", "at a sampled step"])
def test_a_weight_that_is_nan_and_is_not_used(torch, steps):
    table = torch.nn.Embedding(3, 2).half()
    optimizer = torch.optim.Adam(table.parameters())  # 0 / 0 for each row with no gradient

    def train():
        with ac.monitor(table, optimizer, every=2):
            for _ in range(steps):
                table(torch.tensor([0])).sum().backward()
                optimizer.step()

    error = failure(train)
    assert (error.step, error.stats.name) == (min(steps, 2), "weight")


def test_a_buffer_spoilt_in_a_step_that_the_loop_dropped(kit, monitor):
    model, optimizer = kit.make(norm=True)
    watching = monitor(model, optimizer, every=2)
    for batch in kit.batches(8, [(1, [0], kit.FORWARD)]):
        if (loss := kit.loss_of(model, batch)).isfinite():
            loss.backward()
            optimizer.step()
    assert [(x.kind, x.name) for x in watching.alerts] == [("non-finite", "norm.running_mean")]


@pytest.mark.parametrize("style", ["before backward", "one ahead", "copied ahead", "zipped"])
def test_a_loop_that_does_not_compute_on_the_batch_it_was_last_given(kit, monitor, style, tmp_path):
    model, optimizer = kit.make()
    watching, loader = monitor(model, optimizer), kit.batches(7, [(3, [5], kit.FORWARD)])

    def before_backward():
        source = watching.steps(loader)
        batch = next(source)
        while True:
            loss, batch = kit.loss_of(model, batch), next(source)
            (loss * 2).backward()
            optimizer.step()
            optimizer.zero_grad()

    def train():
        source = watching.steps(loader)
        if style == "copied ahead":
            source = ({key: x.clone() for key, x in batch.items()} for batch in source)
        if style == "zipped":
            pairs = zip(watching.steps(range(7)), loader, strict=False)
            kit.train(model, optimizer, (batch for _, batch in pairs))
        kit.train(model, optimizer, (batch for batch, _ in itertools.pairwise(source)))

    with ac.options(dump_dir=tmp_path):
        failure(before_backward if style == "before backward" else train)
    kit.assert_gate(watching.alerts[0], 3, "forward", [5])
    [file] = tmp_path.glob("*batch*")
    assert ac.load(file)["batch.control"][5] == kit.FORWARD


def test_a_number_that_was_observed_is_not_blamed_on_the_hardware(kit, monitor):
    job = kit.make()
    watching = monitor(*job)
    kit.train(*job, kit.batches(1))
    watching.observe(best=math.inf)
    text = str(failure(kit.train, *job, watching.steps(kit.batches(1))))
    assert ("best is Inf" in text, "hardware" in text) == (True, False)


def test_calls_that_are_not_trained_on_are_neither_kept_nor_blamed(kit, monitor):
    model, optimizer = kit.make()
    watching = monitor(model, optimizer)
    kit.loss_of(model, kit.batches(1, [(0, [1], kit.FORWARD)])[0])
    failure(kit.train, model, optimizer, kit.batches(1, [(0, [4], kit.FORWARD)]))
    kit.assert_gate(watching.alerts[0], 0, "forward", [4])


@pytest.mark.parametrize(("control", "runs"), [(-1.0, 4), (0.0, 5)], ids=["forward", "backward"])
def test_under_skip_the_body_runs_again_only_if_it_must(torch, kit, monitor, control, runs):
    model, optimizer = kit.make()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 4)  # a fifth step would raise
    watching, seen = monitor(model, optimizer, on_failure="skip"), []
    loader = watching.steps(kit.batches(4, [(3, [2], control)]))
    kit.train(model, optimizer, loader, after=lambda: seen.append(schedule.step()))
    [alert] = watching.alerts
    assert (len(seen), alert.origin.lineno, alert.rows) == (runs, kit.GATE_LINE, (2,))
    assert ("the loop's body was run 1 more time" in alert.message) == (runs == 5)


def test_a_loop_can_catch_the_error_and_go_on(torch, kit, monitor):
    job = kit.make()
    loader = torch.utils.data.DataLoader(kit.batches(4, [(1, [0], 0.0)]), batch_size=None)
    watching = monitor(*job)
    steps = watching.steps(loader)
    assert steps.sampler is loader.sampler
    source = iter(steps)
    failure(kit.train, *job, source)
    kit.train(*job, source)
    assert (watching.step, watching.skipped) == (4, 1)


@pytest.mark.parametrize("wrapper", ["guard", "watch"])
def test_a_step_that_is_guarded_or_watched_too_is_counted_once(kit, monitor, wrapper):
    model, optimizer = kit.make()
    watching = monitor(model, optimizer, on_failure="skip")

    def step(batch):
        optimizer.zero_grad()
        loss = kit.loss_of(model, dict(batch))
        loss.backward()
        optimizer.step()
        return loss

    wrapped = getattr(ac, wrapper)(step, level="report")
    for batch in kit.batches(3, [(1, [2], kit.FORWARD)]):
        wrapped(batch)
    [alert] = watching.alerts
    kit.assert_gate(alert, 1, "forward", [2])
    assert (watching.step, ac.all_finite(model)) == (3, True)


def test_a_short_last_batch_is_no_spike(torch, monitor):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    watching = monitor(model, optimizer)
    for step in range(50):
        x = torch.full((1 if step == 30 else 16, 1), 100.0 if step in (30, 40) else 1.0)
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [alert.step for alert in watching.alerts] == [40]


@pytest.mark.parametrize("bad", [0, 1])
def test_parameters_that_an_optimizer_names_alike_are_all_read(torch, monitor, bad):
    layers = [torch.nn.Linear(1, 1) for _ in range(2)]
    optimizer = torch.optim.SGD([{"params": layer.named_parameters()} for layer in layers])
    monitor(optimizer=optimizer)
    sum(layer(torch.ones(1)) for layer in layers).backward()
    layers[bad].weight.grad.fill_(math.nan)
    failure(optimizer.step)
    assert ac.all_finite(layers)


def test_what_is_observed_between_two_optimizers_is_read(torch, monitor):
    layer = torch.nn.Linear(1, 1)
    first, second = (torch.optim.SGD([x]) for x in layer.parameters())
    watching = monitor(layer, [first, second], on_failure="skip")
    for value in (math.nan, 1.0):
        layer(torch.ones(1)).backward()
        first.step()
        watching.observe(kl=value)
        second.step()
    assert [alert.name for alert in watching.alerts] == ["kl"]
