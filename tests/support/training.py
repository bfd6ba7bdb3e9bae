"""A small model with faults that a batch can set off, and the loops that train it."""

import contextlib
import copy
import inspect
import math

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import arraycheck as ac

ROWS = 8  # as many as there are features, so that a shape does not tell which axis has the rows


class Gate(nn.Module):
    """Fails forwards for a negative control, and only backwards for a control of zero."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(ROWS))

    def forward(self, x, control):
        return x * (self.gain * control).sqrt()  # ORIGIN


class Net(nn.Module):
    def __init__(self, *, norm=False, reentrant=None):
        super().__init__()
        self.head = nn.Linear(ROWS, 1)  # registered out of the order in which they run
        self.stem, self.gate, self.dropout = nn.Linear(ROWS, ROWS), Gate(), nn.Dropout(0.25)
        self.norm = nn.BatchNorm1d(ROWS) if norm else nn.Identity()
        self.reentrant = reentrant

    def forward(self, x, control):
        x = self.dropout(self.stem(x))
        if self.reentrant is None:
            x = self.gate(x, control)
        else:
            x = checkpoint(self.gate, x, control, use_reentrant=self.reentrant)
        return self.head(self.norm(x).tanh()).squeeze(1)


GATE_LINE = next(
    inspect.getsourcelines(Gate)[1] + i
    for i, line in enumerate(inspect.getsourcelines(Gate)[0])
    if line.endswith("# ORIGIN\n")
)
FORWARD, BACKWARD = -1.0, 0.0


def make(**options):
    torch.manual_seed(0)
    model = Net(**options)
    return model, torch.optim.AdamW(model.parameters(), 1e-2)


def batches(count, faults=(), seed=1):
    """Each of `faults` is a batch's number, its rows, and their control."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for _ in range(count):
        x = torch.randn(ROWS, ROWS, generator=generator)
        made.append({"x": x, "control": torch.ones(ROWS, 1), "y": x.sum(1).sin()})
    for number, rows, control in faults:
        made[number]["control"][rows] = control
    return made


def loss_of(model, batch):
    target = batch.pop("y")  # as loops do with their labels
    return (model(**batch) - target).square().mean()


def train(model, optimizer, loader, *, accumulate=1, clip=None, scaler=None, after=None):
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for number, batch in enumerate(loader, 1):
        steps = number % accumulate == 0
        with (
            contextlib.nullcontext()
            if steps
            else getattr(model, "no_sync", contextlib.nullcontext)()
        ):
            scaler.scale(loss_of(model, batch) / accumulate).backward()
        if steps:
            for one in optimizers:
                if clip:
                    scaler.unscale_(one)
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            for one in optimizers:
                scaler.step(one)
            scaler.update()
            model.zero_grad()
            if after is not None:
                after()


def state_of(model, optimizer):
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    return copy.deepcopy([model.state_dict(), [one.state_dict() for one in optimizers]])


def assert_same(one, other):
    if isinstance(one, torch.Tensor):
        assert torch.equal(one, other)
    elif isinstance(one, (dict, list, tuple)):
        assert len(one) == len(other)
        for key in one if isinstance(one, dict) else range(len(one)):
            assert_same(one[key], other[key])
    else:
        assert one == other or (math.isnan(one) and math.isnan(other))


def assert_gate(alert, step, phase, rows, micro_batch=0, rank=None):
    """Hold an alert to the line of `Gate`."""
    assert isinstance(alert, ac.Alert)
    origin = alert.origin
    assert origin is not None, str(alert)
    assert (origin.filename, origin.lineno, origin.exact) == (__file__, GATE_LINE, True), str(alert)
    found = (alert.step, alert.rank, alert.micro_batch, alert.rows, origin.phase)
    assert found == (step, rank, micro_batch, tuple(rows), phase), str(alert)
    assert alert.name.endswith("gate"), str(alert)
