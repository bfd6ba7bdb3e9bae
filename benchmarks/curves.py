"""Small models, really trained, whose curves `alerts.py` holds the monitor's rules to.

Each run is in float32, and records what a monitor would see. A run *ends* at the first step at
which an activation would not fit float16, so that no CPU has to compute in that type.
"""

import functools
import math
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

FLOAT16_MAX = 65504.0
CONTEXT = 24


class Curve(NamedTuple):
    name: str
    loss: np.ndarray
    grad_norm: np.ndarray
    peaks: dict  # by module: its largest output at each step
    overflow: int | None  # the step at which it ended
    planted: list  # the steps that were given a corrupted batch


@functools.cache
def text():
    return torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))


def text_batch(size):
    starts = torch.randint(len(text()) - CONTEXT - 1, (size, 1))
    window = text()[starts + torch.arange(CONTEXT + 1)]
    return window[:, :-1], window[:, 1:]


class Block(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.norm1, self.norm2 = norm(width), norm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, norm=nn.LayerNorm, size=8, width=32):
        super().__init__()
        self.size, self.embed = size, nn.Embedding(128, width)
        self.position = nn.Parameter(torch.zeros(CONTEXT, width))
        self.blocks = nn.Sequential(Block(width, norm), Block(width, norm))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128)

    def loss(self, corrupt):
        x, y = text_batch(self.size)
        logits = self.head(self.norm(self.blocks(self.embed(x) + self.position)))
        return F.cross_entropy(logits.flatten(0, 1), (y * (not corrupt)).flatten())


class Recurrent(nn.Module):
    def __init__(self, cell=nn.LSTM):
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 16), nn.Linear(48, 128)
        self.cell = cell(16, 48, batch_first=True)

    def loss(self, corrupt):
        x, y = text_batch(8)
        logits = self.head(self.cell(self.embed(x))[0])
        return F.cross_entropy(logits.flatten(0, 1), (y * (not corrupt)).flatten())


class Regression(nn.Module):
    """It fits a fixed random network, with noise that has the given degrees of freedom."""

    def __init__(self, freedom=30.0, size=32):
        super().__init__()
        hidden = [layer for _ in range(3) for layer in (nn.Linear(48, 48), nn.ReLU())]
        self.layers = nn.Sequential(nn.Linear(8, 48), *hidden, nn.Linear(48, 1))
        self.teacher, self.size = (torch.randn(8, 16) / 2, torch.randn(16, 1) / 2), size
        self.noise = torch.distributions.StudentT(freedom, 0.0, 0.1)

    def loss(self, corrupt):
        x = torch.randn(self.size, 8)
        y = (x @ self.teacher[0]).tanh() @ self.teacher[1] + self.noise.sample((self.size, 1))
        return F.mse_loss(self.layers(x), -y if corrupt else y)


class Density(Regression):
    """Its loss is a log-likelihood, which falls through zero."""

    def __init__(self):
        super().__init__()
        self.log_sigma = nn.Parameter(torch.zeros(()))

    def loss(self, corrupt):
        return super().loss(corrupt) * (-2 * self.log_sigma).exp() / 2 + self.log_sigma


class Convolutional(nn.Module):
    """It tells the direction of stripes in noise. The loss gets small, and then varies widely."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(72, 6)),
        )

    def loss(self, corrupt):
        y, grid = torch.randint(6, (16,)), torch.arange(10.0)
        angle = (y * math.pi / 6).view(-1, 1, 1, 1)
        phase = angle.cos() * grid + angle.sin() * grid[:, None] + 7 * torch.rand(16, 1, 1, 1)
        x = phase.sin() + 1.5 * torch.randn(16, 1, 10, 10)
        return F.cross_entropy(self.layers(x), (y + corrupt) % 6)


def constant(step):
    return 1.0


def warm_cosine(step):
    return min(1, (step + 1) / 200) * (1 + math.cos(math.pi * step / 2600)) / 2


def restarts(step):
    return min(1, (step + 1) / 50) * (1 + math.cos(math.pi * (step % 600) / 600)) / 2


def runaway(doubling):
    return lambda step: 2 ** (step / doubling)


def adam(rate, **options):
    return functools.partial(torch.optim.Adam, lr=rate, **options)


def sgd(rate):
    return functools.partial(torch.optim.SGD, lr=rate, momentum=0.9)


_NO_NORM = functools.partial(Transformer, nn.Identity)
_RELU_RNN = functools.partial(Recurrent, functools.partial(nn.RNN, nonlinearity="relu"))
# Each is a model, an optimizer and a schedule.
HEALTHY = {
    "transformer, warm-up": (Transformer, adam(3e-3), warm_cosine),
    "transformer, restarts": (Transformer, adam(1e-2), restarts),
    "transformer, batch of 1": (functools.partial(Transformer, size=1), adam(2e-3), constant),
    "LSTM, restarts": (Recurrent, adam(1e-2), restarts),
    "regression, warm-up": (Regression, sgd(1e-2), warm_cosine),
    "regression, restarts": (Regression, adam(3e-3), restarts),
    "regression, heavy tails": (functools.partial(Regression, 5.0, 8), adam(1e-3), constant),
    "density, warm-up": (Density, adam(3e-3), warm_cosine),
    "convolutional, restarts": (Convolutional, sgd(3e-2), restarts),
}
DIVERGING = {
    "transformer, rate too high": (Transformer, adam(0.3), warm_cosine),
    "transformer, rate far too high": (Transformer, adam(1.0), warm_cosine),
    "transformer, runaway rate": (Transformer, adam(3e-3), runaway(60)),
    "no norms, rate too high": (_NO_NORM, adam(0.06), warm_cosine),
    "no norms, runaway rate": (_NO_NORM, adam(1e-3), runaway(80)),
    "ReLU RNN, runaway rate": (_RELU_RNN, adam(1e-3), runaway(60)),
    "regression, runaway Adam": (Regression, adam(1e-3), runaway(50)),
    "regression, runaway SGD": (Regression, sgd(3e-3), runaway(100)),
}


def train(name, seed, steps=2500, planted=()):
    torch.manual_seed(seed)
    make, optimize, schedule = (HEALTHY | DIVERGING)[name]
    model, seen = make(), {}
    optimizer = optimize(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)

    def note(path, module, args, output):
        output = output[0] if isinstance(output, tuple) else output
        seen.setdefault(path, []).append(output.detach().abs().max().item())

    for path, module in model.named_modules():
        module.register_forward_hook(functools.partial(note, path))
    losses, norms, overflow = [], [], None
    for step in range(steps):
        loss = model.loss(step in planted)
        if not all(peaks[-1] <= FLOAT16_MAX for peaks in seen.values()):
            overflow = step
            break
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())
        optimizer.step()
        scheduler.step()
    peaks = {path: np.array(values[: len(losses)]) for path, values in seen.items()}
    return Curve(name, np.array(losses), np.array(norms), peaks, overflow, list(planted))


def all_curves(seed):
    """Yield every run once, and then some healthy ones again with corrupted batches."""
    for name in HEALTHY | DIVERGING:
        yield train(name, seed)
    for name in list(HEALTHY)[::2]:
        yield train(name, seed, 900, planted=(500, 520, 700, 850))
