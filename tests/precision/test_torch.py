"""`accuracy` on PyTorch: models, autocast, the backward pass and optimizers."""

import copy

import numpy as np
import pytest

import arraycheck as ac

from support.precision import assert_blames

pytestmark = pytest.mark.needs("torch")

DTYPES = ["float32", "float16", "bfloat16", "autocast"]


@pytest.fixture(autouse=True)
def _seeded(torch):
    torch.manual_seed(0)


def mlp(nn):
    hidden = [m for _ in range(6) for m in (nn.Linear(32, 32), nn.LayerNorm(32), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Dropout(0.1), nn.GELU(), nn.Linear(32, 10)), (32, 32)


def cnn(nn):
    first = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(8, 10)), (8, 3, 12, 12)


def transformer(nn):
    layers = [nn.TransformerEncoderLayer(32, 4, 64, p, batch_first=True) for p in (0.0, 0.1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10)), (4, 8, 32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("build", [mlp, cnn, transformer])
def test_healthy_models_are_ok_forward_and_backward(torch, build, dtype):
    model, shape = build(torch.nn)
    x = torch.randn(shape)
    if dtype != "autocast":
        model, x = model.to(getattr(torch, dtype)), x.to(getattr(torch, dtype))

    def step(x):
        with torch.autocast("cpu", enabled=dtype == "autocast"):
            logits = model(x)
        loss = torch.nn.functional.cross_entropy(logits.float(), torch.arange(len(x)) % 10)
        loss.backward()
        return logits, loss.item(), {name: p.grad for name, p in model.named_parameters()}

    found = ac.accuracy(step)(x)
    assert found.ok, found
    assert found.error > 0


@pytest.mark.parametrize("bias", [True, False])
def test_the_reference_of_an_lstm_is_its_own_in_float64(torch, bias):
    model = torch.nn.LSTM(4, 8, 2, bias=bias, bidirectional=True, batch_first=True)

    def gradient(model, x):
        output, (_, cell) = model(x)
        return torch.autograd.grad(output.square().sum() + cell.sum(), model.weight_hh_l0)[0]

    x = torch.randn(3, 5, 4)
    exact = gradient(copy.deepcopy(model).double(), x.double())
    expected = (gradient(model, x) - exact).abs().max() / exact.abs().max()
    assert ac.accuracy(gradient)(model, x).error == pytest.approx(float(expected), rel=1e-3)


def test_the_reference_of_attention_uses_nothing_that_the_call_saved(torch):
    def gradient(q):
        out = torch.nn.functional.scaled_dot_product_attention(q, q, q)
        return torch.autograd.grad(out.square().sum(), q)[0]

    q = torch.randn(1, 2, 6, 8, requires_grad=True)
    exact = gradient(q.detach().double().requires_grad_())
    expected = (gradient(q) - exact).abs().max() / exact.abs().max()
    assert ac.accuracy(gradient)(q).error == pytest.approx(float(expected), rel=1e-3)


def test_a_relu_at_a_near_tie_is_no_finding(torch):
    def gradient(x):
        return torch.autograd.grad(((1 + x) - 1).relu().sum(), x)[0]

    x = torch.randn(100)
    x[0] = 1e-9
    assert ac.accuracy(gradient)(x.requires_grad_()).ok
    assert not ac.accuracy(gradient)(torch.full((100,), 1e-9, requires_grad=True)).ok


def test_a_loss_in_the_backward_pass_has_its_forward_line(torch):
    def gradient(x):
        squashed = torch.tanh(x)  # culprit
        return torch.autograd.grad(squashed.sum(), x)[0]

    found = ac.accuracy(gradient)(torch.linspace(6, 8, 8, requires_grad=True))
    assert_blames(found, "cancellation")
    assert found.culprits[0].phase == "backward"


def test_gradients_that_underflow(torch):
    def gradient(x, weight):
        y = x * weight  # culprit
        (y.float().sum() * 1e-4).backward()
        return x.grad

    x = torch.ones(4, dtype=torch.float16, requires_grad=True)
    found = ac.accuracy(gradient)(x, torch.full((4,), 1e-4, dtype=torch.float16))
    assert_blames(found, "underflow")
    assert "scale the loss" in found.culprits[0].remedy


def test_positions_that_autocast_merges(torch):
    def rotary(positions, frequencies):
        with torch.autocast("cpu"):
            angles = positions[:, None] @ frequencies[None]  # culprit
        return angles.float().cos()

    found = ac.accuracy(rotary)(torch.arange(1024.0), torch.tensor([1.0, 0.5]))
    assert_blames(found, "cast")
    (line,) = found.needs_wider
    assert line.endswith(f"test_torch.py:{found.culprits[0].lineno}")


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_whose_updates_are_absorbed(torch, foreach):
    weights = [torch.full((n,), 1.5, dtype=torch.bfloat16, requires_grad=True) for n in (2, 3)]
    optimizer = torch.optim.SGD(weights, lr=2e-3, foreach=foreach)

    def train():
        for _ in range(100):
            optimizer.zero_grad()
            sum(w.sum() for w in weights).backward()
            optimizer.step()  # culprit
        return weights

    found = ac.accuracy(train)()
    assert_blames(found, "absorption")
    assert found.culprits[0].name == "optimizer"


def test_needs_wider_names_a_module_and_that_is_enough(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Tanh(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    nn.init.constant_(model[1].bias, 30)
    x, model = torch.randn(16, 8).bfloat16(), model.bfloat16()
    found = ac.accuracy(model)(x)
    assert (found.needs_wider, found.culprits[0].name) == (("1", "2"), "2")

    def fixed(x):
        return model[3](wide(model[0](x).float()).bfloat16())

    wide = copy.deepcopy(model[1:3]).float()
    assert ac.accuracy(fixed)(x).ok


def test_a_training_step_is_the_step_that_it_would_have_been(torch):
    def outcome(wrap):
        torch.manual_seed(0)
        model, shape = cnn(torch.nn)
        model.append(torch.nn.Dropout())
        optimizer, x = torch.optim.AdamW(model.parameters(), eps=1e-3), torch.randn(shape)

        def step():
            loss = model(x).square().mean()
            loss.backward()
            losses.append(loss.item())
            optimizer.step()
            return model[0].weight

        losses = []
        found = wrap(step)()
        state = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        return found, [losses, torch.rand(1).item(), *((x.dtype, x.tolist()) for x in state)]

    _, expected = outcome(lambda step: step)
    found, state = outcome(ac.accuracy)
    assert (found.ok, state) == (True, expected)
    found, state = outcome(lambda step: lambda: ac.accuracy(step, rtol=1e-9)().needs_wider)
    assert (bool(found), state) == (True, expected)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_with_a_loss_scale_a_checkpoint_and_clipping(torch, fused):
    from torch.utils.checkpoint import checkpoint

    model, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=fused)

    def step(x):
        with torch.autocast("cpu", torch.float16):
            loss = checkpoint(model, x, use_reentrant=False).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        return model

    found = ac.accuracy(step)(torch.randn(8, 4))
    assert found.ok, found
    assert 0 < found.error < 1e-3


def test_dropout_as_a_gpu_runs_it(torch):
    def dropped(x):
        return torch.native_dropout(x.exp() - 1, 0.5, True)[0]  # culprit

    assert_blames(ac.accuracy(dropped)(torch.full((32,), 1e-7)), "cancellation")
    assert ac.accuracy(dropped)(torch.ones(32)).ok


def test_inference_mode_and_transforms(torch):
    def gain(x):
        return (x.exp() - 1) / x  # culprit

    x = torch.full((4,), 1e-6)
    with torch.inference_mode():
        assert_blames(ac.accuracy(gain)(x), "cancellation")
        assert ac.accuracy(torch.nn.Linear(4, 4))(x).ok
    assert_blames(ac.accuracy(torch.vmap(gain))(x), "cancellation")
    assert ac.accuracy(torch.func.grad(lambda x: x.sin().square().sum()))(x).ok


def test_complex_numbers(torch):
    def power(x):
        spectrum = torch.fft.rfft(x)
        return torch.view_as_real(spectrum[:, None] @ spectrum[None].conj()), spectrum.conj()

    assert ac.accuracy(power)(torch.randn(16)).ok


@pytest.mark.parametrize("shape", [(8, 8), (3, 9, 6)])
def test_singular_vectors_may_have_either_sign(torch, shape):
    for x in torch.randn(10, *shape):
        found = ac.accuracy(torch.linalg.svd, rtol=1e-3)(x, full_matrices=False)
        assert found.ok, found


def test_constants_from_python_and_numpy(torch):
    table = np.float32([0.1, 0.2])

    def scaled(x):
        return x * torch.tensor([0.5, 1.5]) * torch.from_numpy(table) + torch.arange(2) / 3

    assert ac.accuracy(scaled)(torch.randn(2)).ok


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda torch, x: torch.from_numpy(np.cos(x.numpy()) - 1) / x, "not traced"),
        (lambda torch, x: x / (x.sum().item() + 0.1), "gave Python a rounded number"),
        (lambda torch, x: x * 2 if (1 + x).sum() > 2 else x, "may go the other way"),
        (lambda torch, x: x * 3 if (1 + x).sum().item() > 2 else x, "may go the other way"),
        (lambda torch, x: x * 2 if torch.equal(1 + x, 1 - x) else x, "may go the other way"),
        (lambda torch, x: torch.normal(x * 3, 1.0), "draws random numbers inside"),
        (lambda torch, x: (x / 3).to_mkldnn().to_dense(), "cannot run in float64"),
    ],
)
def test_what_cannot_be_compared(torch, function, words):
    found = ac.accuracy(function)(torch, torch.tensor([1e-9, 3.3e-9]))
    assert not found.ok
    assert words in " ".join(found.skipped), found
