"""A second set of programs that lose digits, in the idioms of each library.

It was written after the rules of `accuracy` were fixed, to measure them; docs/accuracy.md has its
score at the first run. The form is that of `formulas`, and the labels are model-labelled.
"""

import numpy as np

from . import formulas
from .formulas import each, mean, normal, solved, tiny, variance

CASES = {}


def case(library, kind, dtype="float32", remedy=""):
    return formulas.case(kind, dtype, remedy, only=(library,), table=CASES)


def lax():
    from jax import lax

    return lax


def nn():
    from jax import nn

    return nn


def log_sum_exp(mp, x):
    return mp.log(mp.fsum(map(mp.exp, x)))


# NumPy


@case("numpy", "cancellation")
class HeronOfANeedle:
    inputs = (100 + tiny(0, 1), 100 + tiny(0, 1), np.full(16, 1.3e-3))

    @each
    def truth(mp, a, b, c):
        s = (a + b + c) / 2
        return mp.sqrt(s * (s - a) * (s - b) * (s - c))

    def unstable(xp, a, b, c):
        half = (a + b + c) / 2
        product = half * (half - a) * (half - b) * (half - c)  # culprit
        return np.sqrt(product)

    def stable(xp, a, b, c):
        return np.sqrt((a + (b + c)) * (c - (a - b)) * (c + (a - b)) * (a + (b - c))) / 4


@case("numpy", "cancellation")
class SlopeOverYears:
    inputs = (2000 + np.arange(24) / 12, 3 + np.arange(24) / 5 + normal(24) / 10)

    def truth(mp, x, y):
        mx, my = mean(mp, x), mean(mp, y)
        return mean(mp, [(a - mx) * (b - my) for a, b in zip(x, y, strict=True)]) / variance(mp, x)

    def unstable(xp, x, y):
        n = len(x)
        rise = np.dot(x - x.mean(), y - y.mean()) * n
        run = n * np.dot(x, x) - np.sum(x) ** 2  # culprit
        return rise / run

    def stable(xp, x, y):
        x = x - x.mean()
        return np.dot(x, y - y.mean()) / np.dot(x, x)


@case("numpy", "cancellation")
class PolynomialNearItsRoot:
    inputs = (np.linspace(1.02, 1.06, 9),)
    truth = each(lambda mp, x: (x - 1) ** 5)

    def unstable(xp, x):
        coefficients = np.array([1, -5, 10, -10, 5, -1], dtype=x.dtype)
        return np.polyval(coefficients, x)  # culprit

    def stable(xp, x):
        return (x - 1) ** 5


@case("numpy", "cancellation")
class ArchimedesPolygons:
    inputs = (np.ones(1),)
    truth = each(lambda mp, one: 6 * 2**10 * mp.sin(mp.pi / (6 * 2**10)))

    def unstable(xp, side):
        for _ in range(10):
            root = np.sqrt(4 - side * side)
            gap = 2 - root  # culprit
            side = np.sqrt(gap)
        return 3 * 2**10 * side

    def stable(xp, side):
        for _ in range(10):
            side = side / np.sqrt(2 + np.sqrt(4 - side * side))
        return 3 * 2**10 * side


@case("numpy", "cancellation", remedy="expm1(x) for exp(x) - 1")
class PlanckAtLongWavelengths:
    inputs = (tiny(-6, -4), np.full(16, 3.0))
    truth = each(lambda mp, f, t: f**3 / mp.expm1(f / t))

    def unstable(xp, frequency, temperature):
        work = np.empty_like(frequency)
        np.divide(frequency, temperature, out=work)
        np.exp(work, out=work)
        work -= 1  # culprit
        return frequency**3 / work

    def stable(xp, frequency, temperature):
        return frequency**3 / np.expm1(frequency / temperature)


@case("numpy", "sensitivity")
class GreatCircleByCosines:
    inputs = (np.full(8, 0.9), 0.9 + np.linspace(1e-3, 3e-3, 8))
    truth = each(lambda mp, a, b: 6371 * (b - a))

    def unstable(xp, a, b):
        cosine = np.sin(a) * np.sin(b) + np.cos(a) * np.cos(b)
        angle = np.arccos(np.clip(cosine, -1, 1))  # culprit
        return 6371 * angle

    def stable(xp, a, b):
        return 2 * 6371 * np.arcsin(np.sin((b - a) / 2))


@case("numpy", "accumulation", "float16")
class ClockOfASimulation:
    inputs = (np.full(1, 0.01),)
    truth = each(lambda mp, dt: 2500 * dt)

    def unstable(xp, dt):
        state = {"time": np.zeros(1, dt.dtype)}
        for _ in range(2500):
            state["time"] += dt  # culprit
        return state["time"]

    def stable(xp, dt):
        return 2500 * dt


@case("numpy", "accumulation", "float16")
class HistogramOfWeights:
    inputs = (np.full(6000, 0.25),)

    def truth(mp, w):
        return [mp.fsum(w[::2]), mp.fsum(w[1::2])]

    def unstable(xp, weights):
        counts = np.zeros(2, weights.dtype)
        np.add.at(counts, np.arange(len(weights)) % 2, weights)  # culprit
        return counts

    def stable(xp, weights):
        counts = np.zeros(2, np.float32)
        np.add.at(counts, np.arange(len(weights)) % 2, weights)
        return counts


@case("numpy", "underflow", remedy="logarithms")
class PosteriorFromLikelihoods:
    inputs = (0.1 + abs(normal(2, 48)) / 50,)

    def truth(mp, rows):
        products = list(map(mp.fprod, rows))
        return [p / mp.fsum(products) for p in products]

    def unstable(xp, likelihoods):
        joint = np.ones(2, likelihoods.dtype)
        for column in likelihoods.T:
            joint = joint * column  # culprit
        return joint / joint.sum()

    def stable(xp, likelihoods):
        logs = np.log(likelihoods).sum(1)
        joint = np.exp(logs - logs.max())
        return joint / joint.sum()


@case("numpy", "ill-conditioned")
class InverseOfAKernelMatrix:
    inputs = (np.linspace(0, 1, 6), np.sin(np.arange(6.0) * 2))

    def truth(mp, x, y):
        return solved(mp, [[mp.exp(-((a - b) ** 2)) for b in x] for a in x], y)

    def unstable(xp, x, y):
        kernel = np.exp(-((x[:, None] - x) ** 2))
        inverse = np.linalg.inv(kernel)  # culprit
        return inverse @ y

    def stable(xp, x, y):
        x = x.astype(np.float64)
        return np.linalg.solve(np.exp(-((x[:, None] - x) ** 2)), y).astype(np.float32)


@case("numpy", "cast", "float64")
class SpeedFromTimestamps:
    inputs = (1.7e9 + 50 * np.arange(20.0), 3 * np.arange(20.0))

    def truth(mp, t, x):
        return [(x[i + 1] - x[i]) / (t[i + 1] - t[i]) for i in range(len(t) - 1)]

    def unstable(xp, seconds, metres):
        seconds = seconds.astype(np.float32)  # culprit
        elapsed = np.diff(seconds)
        return np.diff(metres).astype(np.float32) / np.maximum(elapsed, 1)

    def stable(xp, seconds, metres):
        seconds = (seconds - seconds[0]).astype(np.float32)
        return np.diff(metres).astype(np.float32) / np.maximum(np.diff(seconds), 1)


@case("numpy", "absorption")
class EntropyOfRareEvents:
    inputs = (tiny(-8, -6),)
    truth = each(lambda mp, p: -p * mp.log(p) - (1 - p) * mp.log1p(-p))

    def unstable(xp, p):
        rare = -p * np.log(p)
        common = -(1 - p) * np.log(1 - p)  # culprit
        return rare + common

    def stable(xp, p):
        return -p * np.log(p) - (1 - p) * np.log1p(-p)


@case("numpy", "cancellation")
class SecondDifference:
    inputs = (np.linspace(0.5, 1, 8),)
    truth = each(lambda mp, x: mp.exp(x) * (2 * mp.sinh(2**-11)) ** 2 * 2**20)

    def unstable(xp, x):
        h = 2.0**-10
        left, middle, right = np.exp(x - h), np.exp(x), np.exp(x + h)
        bend = left - 2 * middle + right  # culprit
        return bend / h**2

    def stable(xp, x):
        return np.exp(x) * (2 * np.sinh(np.float32(2**-11))) ** 2 * 2**20


@case("numpy", "cancellation")
class OrthogonalPart:
    inputs = (normal(12), 3 * normal(12) + normal(12, seed=1) * 1e-5)

    def truth(mp, u, v):
        share = mp.fdot(u, v) / mp.fdot(u, u)
        return [b - share * a for a, b in zip(u, v, strict=True)]

    def unstable(xp, u, v):
        unit = u / np.linalg.norm(u)
        along = (unit @ v) * unit
        return v - along  # culprit

    def stable(xp, u, v):
        u, v = u.astype(np.float64), v.astype(np.float64)
        return (v - (u @ v) / (u @ u) * u).astype(np.float32)


# PyTorch


@case("torch", "cancellation", remedy="sigmoid(-x)")
class CrossEntropyOfAConfidentMistake:
    inputs = (np.linspace(12, 15, 8),)

    def truth(mp, x):
        return mean(mp, [mp.log1p(mp.exp(v)) for v in x])

    def unstable(torch, logits):
        p = torch.sigmoid(logits)
        other = 1 - p  # culprit
        return -torch.log(other).mean()

    def stable(torch, logits):
        return torch.nn.functional.softplus(logits).mean()


@case("torch", "underflow", "float16", "log_softmax")
class LogOfSoftmax:
    inputs = (np.array([0.0, 5, 12, 19, 20]),)

    def truth(mp, x):
        return [v - log_sum_exp(mp, x) for v in x]

    def unstable(torch, logits):
        p = torch.softmax(logits, -1)  # culprit
        return p.log()

    def stable(torch, logits):
        return torch.log_softmax(logits, -1)


@case("torch", "cancellation", remedy="donot_use_mm")
class CdistOfNearPoints:
    inputs = (100 + normal(30, 3) / 10, 100 + normal(30, 3, seed=1) / 10)

    def truth(mp, a, b):
        return [[mp.norm(mp.matrix(p) - mp.matrix(q)) for q in b] for p in a]

    def unstable(torch, a, b):
        return torch.cdist(a, b)  # culprit

    def stable(torch, a, b):
        return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


@case("torch", "absorption", "bfloat16")
class MovingAverageOfWeights:
    inputs = (np.linspace(1.1, 1.5, 6), np.linspace(2, 2.5, 6))
    truth = each(lambda mp, a, w: w + (a - w) * (1 - mp.mpf("0.002")) ** 300)

    def unstable(torch, average, weights):
        average = average.clone()
        for _ in range(300):
            average.lerp_(weights, 0.002)  # culprit
        return average

    def stable(torch, average, weights):
        average, weights = average.float(), weights.float()
        for _ in range(300):
            average.lerp_(weights, 0.002)
        return average


@case("torch", "cast", "bfloat16")
class SinusoidalEmbedding:
    inputs = (np.array([1.0, 0.5, 0.125]),)

    def truth(mp, f):
        return [[mp.sin(p * v) for v in f] for p in range(1000)]

    def unstable(torch, frequencies):
        positions = torch.arange(1000, dtype=frequencies.dtype)  # culprit
        angles = torch.outer(positions, frequencies)
        return angles.sin()

    def stable(torch, frequencies):
        return torch.outer(torch.arange(1000.0), frequencies.float()).sin().bfloat16()


@case("torch", "cancellation", "bfloat16")
class NoiseLevelOfADiffusion:
    inputs = (np.linspace(1e-4, 2e-3, 20),)

    def truth(mp, betas):
        return [mp.sqrt(1 - mp.fprod(1 - b for b in betas[: i + 1])) for i in range(len(betas))]

    def unstable(torch, betas):
        kept = torch.exp(torch.cumsum(torch.log1p(-betas), 0))
        lost = 1 - kept  # culprit
        return lost.sqrt()

    def stable(torch, betas):
        return (-torch.expm1(torch.cumsum(torch.log1p(-betas), 0))).sqrt()


@case("torch", "cancellation")
class DivergenceFromAUnitGaussian:
    inputs = (normal(32) * 1e-3,)

    def truth(mp, x):
        return mp.fsum(mp.expm1(v) - v for v in x) / 2

    def unstable(torch, log_variance):
        variance = log_variance.exp()
        terms = variance - 1 - log_variance  # culprit
        return terms.sum() / 2

    def stable(torch, v):
        return (v * v / 2 + v**3 / 6 + v**4 / 24).sum() / 2


@case("torch", "overflow", "float16")
class RootMeanSquareNorm:
    inputs = (np.r_[normal(15) * 20, 400],)

    def truth(mp, x):
        return [v / mp.sqrt(mean(mp, [u * u for u in x])) for v in x]

    def unstable(torch, x):
        power = x.pow(2).mean(-1, keepdim=True)  # culprit
        return x * torch.rsqrt(power)

    def stable(torch, x):
        return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True))).half()


@case("torch", "accumulation", "bfloat16")
class AccumulatedGradients:
    rtol = 0.05  # it is 12% off, which the default for a gradient in bfloat16 lets pass
    inputs = (0.5 + abs(normal(500, 3)) / 10,)

    def truth(mp, rows):
        return [mp.fsum(column) for column in zip(*rows, strict=True)]

    def unstable(torch, batches):
        weight = torch.ones(3, dtype=batches.dtype, requires_grad=True)
        for batch in batches:
            (weight * batch).sum().backward()  # culprit
        return weight.grad

    def stable(torch, batches):
        weight = torch.ones(3, requires_grad=True)
        for batch in batches:
            (weight * batch).sum().backward()
        return weight.grad


@case("torch", "cancellation")
class GradientOfASaturatedGate:
    inputs = (np.linspace(11, 14, 8),)
    truth = each(lambda mp, x: 3 * mp.exp(-x) / (1 + mp.exp(-x)) ** 2)

    def unstable(torch, x):
        x = x.clone().requires_grad_()
        gate = torch.sigmoid(x)  # culprit
        loss = (3 * gate).sum()
        return torch.autograd.grad(loss, x)[0]

    def stable(torch, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad((-3 * torch.sigmoid(-x)).sum(), x)[0]


@case("torch", "ill-conditioned")
class LogDeterminantOfACovariance:
    inputs = (normal(40, 1) + normal(40, 4, seed=1) * 2e-3,)

    def truth(mp, x):
        return mp.log(mp.det(mp.matrix(x).T * mp.matrix(x)))

    def unstable(torch, x):
        covariance = x.T @ x
        factor = torch.linalg.cholesky(covariance)  # culprit
        return 2 * factor.diagonal().log().sum()

    def stable(torch, x):
        return 2 * torch.linalg.qr(x).R.diagonal().abs().log().sum()


@case("torch", "cancellation", "float16")
class CosineDistanceOfNearVectors:
    inputs = (normal(32), normal(32) + normal(32, seed=1) / 40)

    def truth(mp, a, b):
        return 1 - mp.fdot(a, b) / mp.sqrt(mp.fdot(a, a) * mp.fdot(b, b))

    def unstable(torch, a, b):
        similarity = torch.nn.functional.cosine_similarity(a, b, dim=0)
        return 1 - similarity  # culprit

    def stable(torch, a, b):
        a, b = a.float(), b.float()
        return (a / a.norm() - b / b.norm()).square().sum() / 2


@case("torch", "cancellation")
class TailOfANormal:
    inputs = (np.linspace(4, 5, 8),)
    truth = each(lambda mp, z: mp.log(mp.ncdf(-z)))

    def unstable(torch, z):
        below = 0.5 * (1 + torch.erf(z / 2**0.5))
        above = 1 - below  # culprit
        return above.log()

    def stable(torch, z):
        return (torch.erfc(z / 2**0.5) / 2).log()


# JAX


@case("jax", "accumulation", "bfloat16")
class ReturnsByAScan:
    inputs = (1 + abs(normal(600)) / 10,)

    def truth(mp, rewards):
        return mp.fsum(rewards) / len(rewards)

    def unstable(jnp, rewards):
        def body(total, reward):
            total = total + reward  # culprit
            return total, None

        total, _ = lax().scan(body, jnp.zeros((), rewards.dtype), rewards)
        return total / len(rewards)

    def stable(jnp, rewards):
        total, _ = lax().scan(lambda t, r: (t + r, None), jnp.float32(0), rewards)
        return total / len(rewards)


@case("jax", "absorption", "float16")
class EulerStepsFarFromTheOrigin:
    inputs = (np.linspace(140, 160, 4), np.linspace(2, 3, 4))
    truth = each(lambda mp, x, v: x + 1000 * v / 64)

    def unstable(jnp, position, speed):
        def step(_, x):
            move = speed / 64
            return x + move  # culprit

        return lax().fori_loop(0, 1000, step, position)

    def stable(jnp, position, speed):
        wide = lax().fori_loop(0, 1000, lambda _, x: x + speed / 64, position.astype("float32"))
        return wide.astype(position.dtype)


@case("jax", "cancellation")
class BiasCorrectionOfAdam:
    inputs = (np.full(4, 1e-6), np.arange(1.0, 5))
    truth = each(lambda mp, rest, t: 1 / mp.sqrt(1 - (1 - rest) ** t))

    def unstable(jnp, rest, steps):
        decayed = jnp.exp(steps * jnp.log1p(-rest))
        correction = 1 - decayed  # culprit
        return lax().rsqrt(correction)

    def stable(jnp, rest, steps):
        return lax().rsqrt(-jnp.expm1(steps * jnp.log1p(-rest)))


@case("jax", "cancellation")
class InverseSinhOfNegatives:
    inputs = (-tiny(2, 3),)
    truth = each(lambda mp, x: mp.asinh(x))

    def unstable(jnp, x):
        root = jnp.sqrt(x**2 + 1)
        inner = x + root  # culprit
        return jnp.log(inner)

    def stable(jnp, x):
        return jnp.arcsinh(x)


@case("jax", "absorption")
class LogCoshLoss:
    inputs = (normal(16) * 1e-3,)

    def truth(mp, x):
        return mean(mp, [mp.log(mp.cosh(v)) for v in x])

    def unstable(jnp, residuals):
        return jnp.mean(jnp.log(jnp.cosh(residuals)))  # culprit

    def stable(jnp, residuals):
        return jnp.mean(jnp.log1p(2 * jnp.sinh(residuals / 2) ** 2))


@case("jax", "cancellation")
class BatchNormOfAnOffsetFeature:
    inputs = (normal(32, 4) + np.array([0, 1, 500, -2]),)

    def truth(mp, rows):
        columns = list(zip(*rows, strict=True))
        moments = [(mean(mp, c), mp.sqrt(variance(mp, c))) for c in columns]
        return [[(v - m) / s for v, (m, s) in zip(row, moments, strict=True)] for row in rows]

    def unstable(jnp, x):
        centre = x.mean(0)
        spread = jnp.maximum(0, jnp.square(x).mean(0) - jnp.square(centre))  # culprit
        return nn().relu((x - centre) * lax().rsqrt(spread) + 9) - 9

    def stable(jnp, x):
        return (x - x.mean(0)) / x.std(0)


@case("jax", "underflow")
class MixtureFarFromItsComponents:
    inputs = (np.array([15.0, 16.0]), np.array([0.0, 0.5, -0.5]))

    def truth(mp, x, centres):
        return [log_sum_exp(mp, [-((v - c) ** 2) / 2 for c in centres]) for v in x]

    def unstable(jnp, x, centres):
        energy = (x[:, None] - centres) ** 2 / 2
        density = jnp.exp(-energy)  # culprit
        return jnp.log(density.sum(1))

    def stable(jnp, x, centres):
        return nn().logsumexp(-((x[:, None] - centres) ** 2) / 2, 1)


@case("jax", "cast")
class TimestepsOfADiffusion:
    inputs = (np.arange(900.0, 1000),)
    truth = each(lambda mp, t: mp.cos(t / 2))

    def unstable(jnp, steps):
        steps = steps.astype(jnp.bfloat16)  # culprit
        angle = steps.astype(jnp.float32) * 0.5
        return jnp.cos(angle)

    def stable(jnp, steps):
        return jnp.cos(steps * 0.5).astype(jnp.bfloat16)


@case("jax", "cancellation")
class GradientOfASinc:
    inputs = (tiny(-3, -2),)
    truth = each(lambda mp, x: mp.cos(x) / x - mp.sin(x) / x**2)

    def unstable(jnp, x):
        import jax

        def total(x):
            ratio = jnp.sin(x) / x  # culprit
            return ratio.sum()

        return jax.grad(total)(x)

    def stable(jnp, x):
        import jax

        return jax.grad(lambda x: (1 - x**2 / 6 + x**4 / 120).sum())(x)


@case("jax", "ill-conditioned")
class InterpolationByMonomials:
    inputs = (np.linspace(1, 2, 6), np.cos(np.arange(6.0)))

    def truth(mp, x, y):
        return solved(mp, [[v**k for k in range(len(x))] for v in x], y)

    def unstable(jnp, x, y):
        matrix = jnp.vander(x, increasing=True)
        return jnp.linalg.solve(matrix, y)  # culprit

    def stable(jnp, x, y):
        """Björck and Pereyra's algorithm."""
        for k in range(len(x) - 1):
            y = y.at[k + 1 :].set((y[k + 1 :] - y[k:-1]) / (x[k + 1 :] - x[: -k - 1]))
        for k in reversed(range(len(x) - 1)):
            y = y.at[k:-1].add(-x[k] * y[k + 1 :])
        return y


@case("jax", "cancellation", remedy="expm1(n * log1p(x))")
class PaymentOfALoan:
    inputs = (tiny(-6, -5),)
    truth = each(lambda mp, r: r / (1 - (1 + r) ** -12))

    def unstable(jnp, rate):
        discount = (1 + rate) ** -12
        annuity = 1 - discount  # culprit
        return rate / annuity

    def stable(jnp, rate):
        return rate / -jnp.expm1(-12 * jnp.log1p(rate))


@case("jax", "cancellation")
class LogRatioOfGammas:
    inputs = (tiny(4, 5),)
    truth = each(lambda mp, x: mp.loggamma(x + 0.5) - mp.loggamma(x))

    def unstable(jnp, x):
        upper = lax().lgamma(x + 0.5)
        lower = lax().lgamma(x)
        return upper - lower  # culprit

    def stable(jnp, x):
        return jnp.log(x) / 2 - 1 / (8 * x)


@case("jax", "cancellation")
class SmallEigenvalueByTheFormula:
    inputs = (1000 + tiny(0, 1), np.full(16, 0.01), np.full(16, 0.5))

    @each
    def truth(mp, a, d, b):
        return (a + d) / 2 - mp.sqrt(((a - d) / 2) ** 2 + b * b)

    def unstable(jnp, a, d, b):
        middle = (a + d) / 2
        radius = jnp.hypot((a - d) / 2, b)
        return middle - radius  # culprit

    def stable(jnp, a, d, b):
        return (a * d - b * b) / ((a + d) / 2 + jnp.hypot((a - d) / 2, b))
