"""Programs that lose digits, each with a stable twin and its true value from mpmath.

A case is a class. `unstable` has the comment ``# culprit`` on the line to change, and `stable` is
the rewrite that its remedy names. Both take a library's namespace and arrays. `truth` takes the
same inputs as lists of mpmath's numbers. The labels are model-labelled.
"""

import numpy as np

CASES = {}


def case(kind, dtype="float32", remedy="", only=("numpy", "torch", "jax"), table=CASES):
    def register(cls):
        cls.kind, cls.dtype, cls.remedy, cls.libraries = kind, dtype, remedy, only
        table[cls.__name__] = cls
        return cls

    return register


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def tiny(low=-7, high=-5):
    return np.logspace(low, high, 16)


def each(function):
    """Make the truth of a formula from that of one element."""
    return lambda mp, *columns: [function(mp, *row) for row in zip(*columns, strict=True)]


def mean(mp, x):
    return mp.fsum(x) / len(x)


def variance(mp, x):
    centre = mean(mp, x)
    return mean(mp, [(v - centre) ** 2 for v in x])


# Cancellation


@case("cancellation", remedy="two passes")
class OnePassVariance:
    inputs = (1000 + normal(200),)
    truth = variance

    def unstable(xp, x):
        second = (x * x).mean()
        first = x.mean()
        return second - first * first  # culprit

    def stable(xp, x):
        return ((x - x.mean()) ** 2).mean()


@case("cancellation", "bfloat16", "two passes", only=("torch", "jax"))
class LayerNormByMoments:
    inputs = (12 + normal(64),)

    def truth(mp, x):
        centre, spread = mean(mp, x), mp.sqrt(variance(mp, x) + mp.mpf("1e-5"))
        return [(v - centre) / spread for v in x]

    def unstable(xp, x):
        centre = x.mean()
        squares = (x**2).mean()
        spread = squares - centre**2  # culprit
        return (x - centre) / xp.sqrt(abs(spread) + 1e-5)

    def stable(xp, x):
        centred = x - x.mean()
        return centred / xp.sqrt((centred**2).mean() + 1e-5)


@case("cancellation", remedy="two passes")
class Covariance:
    inputs = (3000 + normal(100), 5000 + normal(100) + normal(100, seed=1))

    def truth(mp, x, y):
        return mean(mp, [a * b for a, b in zip(x, y, strict=True)]) - mean(mp, x) * mean(mp, y)

    def unstable(xp, x, y):
        joint = (x * y).mean()
        apart = x.mean() * y.mean()
        return joint - apart  # culprit

    def stable(xp, x, y):
        return ((x - x.mean()) * (y - y.mean())).mean()


@case("cancellation", remedy="expm1")
class ExpMinusOne:
    inputs = (tiny(),)
    truth = each(lambda mp, x: mp.expm1(x) / x)

    def unstable(xp, x):
        grown = xp.exp(x)
        gain = grown - 1  # culprit
        return gain / x

    def stable(xp, x):
        return xp.expm1(x) / x


@case("cancellation", "float16", "expm1")
class ChanceOfAnEvent:
    inputs = (tiny(-3.7, -2.5),)
    truth = each(lambda mp, x: -mp.expm1(-x))

    def unstable(xp, rate):
        survives = xp.exp(-rate)
        return 1 - survives  # culprit

    def stable(xp, rate):
        return -xp.expm1(-rate)


@case("cancellation", remedy="sin(x / 2)")
class Versine:
    inputs = (tiny(-4, -2),)
    truth = each(lambda mp, x: (1 - mp.cos(x)) / x**2)

    def unstable(xp, x):
        cosine = xp.cos(x)
        rest = 1 - cosine  # culprit
        return rest / (x * x)

    def stable(xp, x):
        return 2 * xp.sin(x / 2) ** 2 / (x * x)


@case("cancellation", remedy="sum of the two terms")
class NeighbouringRoots:
    inputs = (tiny(4, 7),)
    truth = each(lambda mp, x: mp.sqrt(x + 1) - mp.sqrt(x))

    def unstable(xp, x):
        above = xp.sqrt(x + 1)
        below = xp.sqrt(x)
        return above - below  # culprit

    def stable(xp, x):
        return 1 / (xp.sqrt(x + 1) + xp.sqrt(x))


@case("cancellation", remedy="sum of the two terms")
class SmallRootOfAQuadratic:
    inputs = (tiny(2.5, 4), 1 + tiny(-1, 0))
    truth = each(lambda mp, b, c: (-b + mp.sqrt(b * b - 4 * c)) / 2)

    def unstable(xp, b, c):
        discriminant = b * b - 4 * c
        root = xp.sqrt(discriminant)
        top = -b + root  # culprit
        return top / 2

    def stable(xp, b, c):
        return -2 * c / (b + xp.sqrt(b * b - 4 * c))


@case("cancellation", remedy="log1p")
class NeighbouringLogarithms:
    inputs = (tiny(4, 6),)
    truth = each(lambda mp, n: mp.log(n + 1) - mp.log(n))

    def unstable(xp, n):
        after = xp.log(n + 1)
        return after - xp.log(n)  # culprit

    def stable(xp, n):
        return xp.log1p(1 / n)


@case("cancellation", remedy="expm1")
class HyperbolicSine:
    inputs = (tiny(),)
    truth = each(lambda mp, x: mp.sinh(x))

    def unstable(xp, x):
        up, down = xp.exp(x), xp.exp(-x)
        twice = up - down  # culprit
        return twice / 2

    def stable(xp, x):
        return xp.exp(-x) * xp.expm1(2 * x) / 2


@case("cancellation", remedy="factor")
class DifferenceOfSquares:
    inputs = (100.001 + normal(16), 100 + normal(16))
    truth = each(lambda mp, a, b: a * a - b * b)

    def unstable(xp, a, b):
        outer = a * a
        inner = b**2
        return outer - inner  # culprit

    def stable(xp, a, b):
        return (a - b) * (a + b)


@case("cancellation", remedy="subtract first")
class DistancesByProducts:
    inputs = (300 + normal(6, 4), 300 + normal(5, 4, seed=1))

    def truth(mp, a, b):
        return [[mp.fsum((u - v) ** 2 for u, v in zip(p, q, strict=True)) for q in b] for p in a]

    def unstable(xp, a, b):
        lengths = (a * a).sum(1)[:, None] + (b * b).sum(1)
        products = a @ b.T
        return lengths - 2 * products  # culprit

    def stable(xp, a, b):
        return ((a[:, None] - b) ** 2).sum(2)


@case("cancellation", remedy="2 * sigmoid")
class TailOfTanh:
    inputs = (np.linspace(6, 8, 16),)
    truth = each(lambda mp, x: mp.log(1 - mp.tanh(x)))

    def unstable(xp, x):
        squashed = xp.tanh(x)
        margin = 1 - squashed  # culprit
        return xp.log(margin)

    def stable(xp, x):
        return xp.log(2 / (1 + xp.exp(2 * x)))


@case("cancellation")
class ForwardDifference:
    inputs = (np.linspace(0.5, 1.2, 16),)
    truth = each(lambda mp, x: (mp.sin(x + 2**-17) - mp.sin(x)) * 2**17)

    def unstable(xp, x):
        ahead = xp.sin(x + 2**-17)
        rise = ahead - xp.sin(x)  # culprit
        return rise * 2**17

    def stable(xp, x):
        return xp.cos(x + 2**-18) * xp.sin(0 * x + 2**-18) * 2**18


@case("cancellation")
class SineRemainder:
    inputs = (tiny(-3, -2),)
    truth = each(lambda mp, x: (x - mp.sin(x)) / x**3)

    def unstable(xp, x):
        sine = xp.sin(x)
        remainder = x - sine  # culprit
        return remainder / x**3

    def stable(xp, x):
        return 1 / 6 - x * x / 120


@case("cancellation")
class NeighbouringReciprocals:
    inputs = (tiny(4, 5),)
    truth = each(lambda mp, x: 1 / x - 1 / (x + 1))

    def unstable(xp, x):
        first = 1 / x
        second = 1 / (x + 1)
        return first - second  # culprit

    def stable(xp, x):
        return 1 / (x * (x + 1))


@case("cancellation")
class UpwardRecurrence:
    """The integral of x**12 * exp(x - 1) from 0 to 1."""

    inputs = (np.ones(1),)

    def truth(mp, one):
        return [mp.quad(lambda x: x**12 * mp.exp(x - 1), [0, 1])]

    def unstable(xp, one):
        integral = xp.exp(-one)
        for n in range(2, 13):
            scaled = n * integral
            integral = 1 - scaled  # culprit
        return integral

    def stable(xp, one):
        integral = 0 * one
        for n in range(30, 12, -1):
            integral = (1 - integral) / n
        return integral


@case("cancellation")
class SeriesOfANegativeExponent:
    inputs = (np.linspace(-9, -8, 4),)
    truth = each(lambda mp, x: mp.exp(x))

    def unstable(xp, x):
        term = total = 1 + 0 * x
        for n in range(1, 45):
            term = term * x / n
            total = total + term  # culprit
        return total

    def stable(xp, x):
        term = total = 1 + 0 * x
        for n in range(1, 45):
            term = term * -x / n
            total = total + term
        return 1 / total


@case("cancellation")
class MovingSumFromTotals:
    inputs = (np.r_[3e6, 1 + normal(40) / 4],)

    def truth(mp, x):
        return [mp.fsum(x[i : i + 2]) for i in range(1, len(x) - 1)]

    def unstable(xp, x):
        totals = xp.cumsum(x, 0)
        return totals[2:] - totals[:-2]  # culprit

    def stable(xp, x):
        return x[1:-1] + x[2:]


@case("cancellation")
class AreaFarFromTheOrigin:
    inputs = (4000 + np.cos(np.arange(7) * np.pi / 3), 7000 + np.sin(np.arange(7) * np.pi / 3))

    def truth(mp, x, y):
        return mp.fsum(x[i] * y[i + 1] - x[i + 1] * y[i] for i in range(6)) / 2

    def unstable(xp, x, y):
        forward = x[:-1] * y[1:]
        backward = x[1:] * y[:-1]
        crossed = forward - backward  # culprit
        return crossed.sum() / 2

    def stable(xp, x, y):
        x, y = x - x[0], y - y[0]
        return (x[:-1] * y[1:] - x[1:] * y[:-1]).sum() / 2


@case("cancellation")
class KineticEnergy:
    inputs = (tiny(-3.3, -2),)
    truth = each(lambda mp, v: 1 / mp.sqrt(1 - v * v) - 1)

    def unstable(xp, speed):
        root = xp.sqrt(1 - speed * speed)
        lorentz = 1 / root
        return lorentz - 1  # culprit

    def stable(xp, speed):
        root = xp.sqrt(1 - speed * speed)
        return speed * speed / (root * (1 + root))


@case("cancellation", remedy="expm1")
class OneWrongElementOfMany:
    inputs = (np.r_[np.linspace(0.5, 1, 999), 1e-7],)
    truth = each(lambda mp, x: mp.expm1(x) / x)

    def unstable(xp, x):
        return (xp.exp(x) - 1) / x  # culprit

    def stable(xp, x):
        return xp.expm1(x) / x


@case("cancellation", remedy="sum of the two terms")
class BesideALossThatIsDiscarded:
    inputs = (tiny(4, 7),)
    truth = each(lambda mp, x: mp.sqrt(x + 1) - mp.sqrt(x))

    def unstable(xp, x):
        unused = xp.exp(1 / x**2) - 1
        gap = xp.sqrt(x + 1) - xp.sqrt(x)  # culprit
        return xp.where(x > 0, gap, unused)

    def stable(xp, x):
        unused = xp.exp(1 / x**2) - 1
        return xp.where(x > 0, 1 / (xp.sqrt(x + 1) + xp.sqrt(x)), unused)


# Absorption


@case("absorption", remedy="log1p")
class LogOfOnePlus:
    inputs = (tiny(-9, -5),)
    truth = each(lambda mp, x: mp.log1p(x))

    def unstable(xp, x):
        return xp.log(1 + x)  # culprit

    def stable(xp, x):
        return xp.log1p(x)


@case("absorption", remedy="log1p")
class SoftplusOverManyScales:
    inputs = (np.linspace(-20, 5, 50),)
    truth = each(lambda mp, x: mp.log1p(mp.exp(x)))

    def unstable(xp, x):
        grown = xp.exp(x)
        return xp.log(1 + grown)  # culprit

    def stable(xp, x):
        return xp.log1p(xp.exp(x))


@case("absorption", remedy="log1p")
class OneSmallElementOfMany:
    inputs = (np.r_[np.linspace(0.1, 1, 999), 1e-8],)
    truth = each(lambda mp, x: mp.log1p(x))

    def unstable(xp, x):
        return xp.log(1 + x)  # culprit

    def stable(xp, x):
        return xp.log1p(x)


@case("absorption", remedy="exp(n * log1p(x))")
class CompoundInterest:
    inputs = (np.linspace(0.02, 0.08, 8),)
    truth = each(lambda mp, r: (1 + r / 525600) ** 525600)

    def unstable(xp, rate):
        per_minute = rate / 525600
        return (1 + per_minute) ** 525600.0  # culprit

    def stable(xp, rate):
        return xp.exp(525600 * xp.log1p(rate / 525600))


@case("absorption", "bfloat16", "copy of the value in float32")
class UpdatesBelowTheSpacing:
    inputs = (np.linspace(1.1, 1.4, 8), np.full(8, 2.0**-9))
    truth = each(lambda mp, w, g: w + 200 * g)

    def unstable(xp, weights, update):
        for _ in range(200):
            weights = weights + update  # culprit
        return weights

    def stable(xp, weights, update):
        master = xp.asarray(weights, dtype=xp.float32)
        for _ in range(200):
            master = master + update
        return xp.asarray(master, dtype=weights.dtype)


@case("absorption", "float16")
class ChangeOfOneUpdate:
    inputs = (np.linspace(1, 2, 8), np.linspace(0.1, 0.3, 8))
    truth = each(lambda mp, w, g: -g / 1024)

    def unstable(xp, weights, gradient):
        step = gradient / 1024
        updated = weights - step  # culprit
        return updated - weights

    def stable(xp, weights, gradient):
        return -gradient / 1024


# Accumulation


@case("accumulation", "bfloat16", "float32")
class SumThatStopsGrowing:
    inputs = (np.ones((400, 2)),)

    def truth(mp, rows):
        return [mp.fsum(column) for column in zip(*rows, strict=True)]

    def unstable(xp, rows):
        total = xp.zeros(2, dtype=rows.dtype)
        for row in rows:
            total = total + row  # culprit
        return total / 1

    def stable(xp, rows):
        total = xp.zeros(2, dtype=xp.float32)
        for row in rows:
            total = total + row
        return total


@case("accumulation", "float16", "float32", only=("numpy",))
class MeanOfColumns:
    inputs = (0.5 + abs(normal(6000, 2)) / 10,)

    def truth(mp, rows):
        return [mean(mp, column) for column in zip(*rows, strict=True)]

    def unstable(xp, rows):
        totals = rows.sum(axis=0)  # culprit
        return totals / len(rows)

    def stable(xp, rows):
        return rows.sum(axis=0, dtype=xp.float32) / len(rows)


@case("accumulation", "float16", "float32", only=("numpy",))
class RunningTotals:
    inputs = (np.full(3000, 0.1),)

    def truth(mp, x):
        return [x[0] * count for count in range(1, len(x) + 1)]

    def unstable(xp, x):
        return xp.cumsum(x)  # culprit

    def stable(xp, x):
        return xp.cumsum(x, dtype=xp.float32)


@case("accumulation", "bfloat16", "float32")
class SlowDecay:
    inputs = (np.linspace(1.1, 1.3, 4), np.full(4, 1 - 2**-8))
    truth = each(lambda mp, x, r: x * r**150)

    def unstable(xp, x, rate):
        for _ in range(150):
            x = x * rate  # culprit
        return x

    def stable(xp, x, rate):
        x = xp.asarray(x, dtype=xp.float32)
        for _ in range(150):
            x = x * rate
        return x


# Underflow and overflow


@case("underflow", "float16", "largest magnitude")
class LengthOfASmallVector:
    inputs = (normal(16) * 1e-4,)

    def truth(mp, x):
        return mp.sqrt(mp.fsum(v * v for v in x))

    def unstable(xp, x):
        squares = x * x  # culprit
        return xp.sqrt(squares.sum())

    def stable(xp, x):
        largest = abs(x).max()
        return largest * xp.sqrt(((x / largest) ** 2).sum())


@case("underflow", remedy="logarithms")
class GeometricMean:
    inputs = (np.linspace(0.01, 0.1, 64),)

    def truth(mp, x):
        return mp.root(mp.fprod(x), len(x))

    def unstable(xp, x):
        product = xp.prod(x)  # culprit
        return product ** (1 / 64)

    def stable(xp, x):
        return xp.exp(xp.log(x).mean())


@case("underflow", "float16", "subtract the maximum")
class LogOfASumOfSmallTerms:
    inputs = (-19 + normal(16) / 4,)

    def truth(mp, x):
        return mp.log(mp.fsum(map(mp.exp, x)))

    def unstable(xp, x):
        terms = xp.exp(x)  # culprit
        return xp.log(terms.sum())

    def stable(xp, x):
        return x.max() + xp.log(xp.exp(x - x.max()).sum())


@case("underflow", "float16")
class SecondMomentOfAdam:
    inputs = (np.linspace(1e-3, 4e-3, 8),)
    truth = each(lambda mp, g: g / (mp.sqrt(g * g / 1024) + mp.mpf(2) ** -14))

    def unstable(xp, gradient):
        moment = gradient * gradient / 1024  # culprit
        root = xp.sqrt(moment)
        return gradient / (root + 2**-14)

    def stable(xp, gradient):
        return gradient / (abs(gradient) / 32 + 2**-14)


@case("overflow", "float16", "largest magnitude")
class NormalizedToZeros:
    inputs = (np.array([100.0, -200.0, 300.0]),)

    def truth(mp, x):
        return [v / mp.sqrt(mean(mp, [u * u for u in x])) for v in x]

    def unstable(xp, x):
        squares = x * x  # culprit
        return x / xp.sqrt(squares.mean())

    def stable(xp, x):
        scaled = x / abs(x).max()
        return scaled / xp.sqrt((scaled * scaled).mean())


# Casts


@case("cast", "bfloat16", "float32")
class RotaryPositions:
    inputs = (np.array([1.0, 0.25]),)

    def truth(mp, frequencies):
        return [[mp.cos(position * f) for f in frequencies] for position in range(600)]

    def unstable(xp, frequencies):
        counts = xp.arange(600)
        positions = xp.asarray(counts, dtype=frequencies.dtype)  # culprit
        angles = positions[:, None] * frequencies
        return xp.cos(angles)

    def stable(xp, frequencies):
        positions = xp.arange(600, dtype=xp.float32)
        angles = positions[:, None] * xp.asarray(frequencies, dtype=xp.float32)
        return xp.asarray(xp.cos(angles), dtype=frequencies.dtype)


@case("cast")
class IntervalsBetweenTimes:
    inputs = (5000 + np.cumsum(1 + abs(normal(20))),)

    def truth(mp, times):
        return [times[i + 1] - times[i] for i in range(len(times) - 1)]

    def unstable(xp, times):
        stored = xp.asarray(times, dtype=xp.float16)  # culprit
        return stored[1:] - stored[:-1]

    def stable(xp, times):
        return xp.asarray(times[1:] - times[:-1], dtype=xp.float16)


# Ill-conditioned problems


def solved(mp, matrix, vector):
    return list(mp.lu_solve(mp.matrix(matrix), mp.matrix(vector)))


@case("ill-conditioned", remedy="solve in float64", only=("numpy", "torch"))
class HilbertSystem:
    inputs = (np.arange(1.0, 7.0), np.ones(6))

    def truth(mp, index, right):
        return solved(mp, [[1 / (i + j - 1) for j in index] for i in index], right)

    def unstable(xp, index, right):
        matrix = 1 / (index[:, None] + index - 1)
        solution = xp.linalg.solve(matrix, right)  # culprit
        return solution * 1

    def stable(xp, index, right):
        index, right = (xp.asarray(x, dtype=xp.float64) for x in (index, right))
        solution = xp.linalg.solve(1 / (index[:, None] + index - 1), right)
        return xp.asarray(solution, dtype=xp.float32)


@case("ill-conditioned", remedy="QR")
class NormalEquations:
    inputs = (np.vander(np.linspace(1, 2, 30), 4), np.vander(np.linspace(1, 2, 30), 4).sum(1))

    def truth(mp, matrix, right):
        return solved(mp, matrix, right)

    def unstable(xp, matrix, right):
        gram = matrix.T @ matrix
        projected = matrix.T @ right
        return xp.linalg.solve(gram, projected)  # culprit

    def stable(xp, matrix, right):
        q, r = xp.linalg.qr(matrix)
        return xp.linalg.solve(r, q.T @ right)


@case("sensitivity", remedy="arctan2")
class SmallAngleBetweenVectors:
    inputs = (1 + tiny(-1, 0), tiny(-3.5, -2.5))
    truth = each(lambda mp, x, y: mp.atan2(y, x))

    def unstable(xp, x, y):
        length = xp.sqrt(x * x + y * y)
        cosine = x / length
        return xp.arccos(cosine)  # culprit

    def stable(xp, x, y):
        return xp.arctan2(y, x)


@case("sensitivity", only=("numpy", "torch"))
class PhaseOfALongSignal:
    inputs = (np.linspace(1e4, 2e4, 16),)
    truth = each(lambda mp, t: mp.sin(t * 441))

    def unstable(xp, time):
        phase = time * 441
        return xp.sin(phase)  # culprit

    def stable(xp, time):
        wide = xp.asarray(time, dtype=xp.float64)
        return xp.asarray(xp.sin(wide * 441), dtype=time.dtype)
