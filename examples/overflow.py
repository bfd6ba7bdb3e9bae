"""Train a small transformer in float16 at too high a rate, be warned, and get the line."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import arraycheck as ac

WIDTH, CONTEXT = 32, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).chunk(3, -1)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def batches(count, size=8):
    """Predict the next character of Python's own documentation."""
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    for _ in range(count):
        rows = text[torch.randint(len(text) - CONTEXT, (size, 1)) + torch.arange(CONTEXT + 1)]
        yield rows[:, :-1], rows[:, 1:]


torch.manual_seed(0)
model = nn.Sequential()
model.embed, model.first, model.second = nn.Embedding(128, WIDTH), Block(), Block()
model.norm, model.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128)
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler("cpu")

monitor = ac.monitor(model, optimizer, scaler=scaler)
try:
    for x, y in monitor.steps(batches(1000)):
        optimizer.param_groups[0]["lr"] = 0.003 * monitor.step  # a warm-up that never ends
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
except ac.NonFiniteError as error:
    print(error)
print("\nThe weights are finite:", ac.all_finite(model))
