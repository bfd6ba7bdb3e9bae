"""`accuracy` on NumPy: the result, its text, and all that cannot be compared."""

import math
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest
from numpy import linspace

import arraycheck as ac
from arraycheck.precision import api, lockstep, recorder

from support.precision import assert_blames, text_of

TINY = np.logspace(-7, -5, 8, dtype=np.float32)
FAR = (1000 + np.random.default_rng(0).standard_normal(100)).astype(np.float32)


def variance(x):
    second = (x * x).mean()
    first = x.mean()
    return second - first * first  # culprit


def assert_skips(found, words):
    assert not found.ok
    assert words in " ".join(found.skipped), found


def test_the_error_is_that_of_the_same_program_in_float64():
    found = ac.accuracy(variance)(FAR)
    exact = variance(FAR.astype(np.float64))
    assert found.error == pytest.approx(abs(variance(FAR) - exact) / exact)
    assert found.digits == pytest.approx(-math.log10(found.error))
    assert not found


def test_it_prints_like_an_origin():
    def gain(rate):
        grown = np.exp(rate)
        return {"gain": (grown - 1) / rate}

    found = ac.accuracy(gain)(np.float32([2.0**-25]))
    (culprit,) = found.culprits
    assert (culprit.op, culprit.phase, culprit.filename) == ("subtract", "forward", __file__)
    lines = [line.strip() for line in str(found).splitlines()]
    assert lines[0].startswith("inaccurate: 'result.gain' has 0.0 correct digits in float32")
    assert lines[2].startswith(
        "7.2 digits lost: cancellation: subtract gives 0 where float64 gives"
    )
    assert f'{culprit.lineno} | return {{"gain": (grown - 1) / rate}}' in lines
    assert "|                  ^^^^^^^^^" in lines
    assert "= operand: 1, of float32[1] (1 to 1)" in lines
    assert lines[-1] == "= help: write expm1(x) for exp(x) - 1"


def test_rtol_decides():
    error = ac.accuracy(variance)(FAR).error
    assert ac.accuracy(variance, rtol=1.01 * error)(FAR).ok
    assert not ac.accuracy(rtol=0.99 * error)(variance)(FAR).ok


def test_rounding_that_only_adds_up_is_not_blamed_on_a_line():
    def smooth(x):
        x = np.sqrt(x) * 1.1
        x = np.sqrt(x) * 1.3
        return x / 1.7

    found = ac.accuracy(smooth, rtol=1e-8)(FAR)
    assert [(c.exact, c.reason[:6]) for c in found.culprits] == [(False, "drift:")]
    assert found.needs_wider


def test_each_array_has_the_tolerance_of_its_own_dtype():
    found = ac.accuracy(lambda x, y: (x * x, (np.exp(y) - 1) / y))(np.float16([0.3]), TINY * 1000)
    assert not found.ok
    assert found.error < 0.01


def test_two_causes_are_two_culprits_and_the_worst_is_first():
    def both(x):
        mild = np.exp(1000 * x) - 1  # mild
        severe = np.log(1 + x / 10)  # culprit
        return mild / x, severe

    found = ac.accuracy(both)(TINY)
    assert [text_of(culprit).rpartition("# ")[2] for culprit in found.culprits] == [
        "culprit",
        "mild",
    ]


def test_a_cause_in_a_loop_is_told_once():
    def repeated(x):
        return sum(variance(x + shift) for shift in range(5))

    found = ac.accuracy(repeated)(FAR)
    assert_blames(found, "cancellation")
    assert len(found.culprits) == 1


def test_a_cancellation_that_is_diluted_is_no_finding():
    assert ac.accuracy(lambda x: (np.exp(x) - 1) + 5)(TINY).ok


def test_elements_that_are_small_by_chance_are_no_finding():
    a, b, c = np.random.default_rng(0).standard_normal((3, 300, 300)).astype(np.float16)
    assert ac.accuracy(lambda a, b, c: a * b + c)(a, b, c).ok
    assert ac.accuracy(lambda a, b: a @ b)(a.astype(np.float32), b.astype(np.float32)).ok


def test_a_tight_rtol_does_not_make_an_error_of_chance():
    a, b = np.random.default_rng(0).standard_normal((2, 200, 200), np.float32)
    exact = a.astype(np.float64) @ b
    expected = abs(a @ b - exact).max() / abs(exact).max()
    assert ac.accuracy(np.matmul, rtol=1e-8)(a, b).error == pytest.approx(expected)


def test_an_error_is_followed_through_views_and_writes():
    def scattered(x):
        grid = np.zeros((4, 8), np.float32, order="F")
        grid[1] = np.exp(x)
        grid.T[:, 1] -= 1  # culprit
        grid[[2, 3]] = x
        np.divide(grid[1, ::-1], x[::-1], out=grid[0])
        return grid[0].copy()

    assert_blames(ac.accuracy(scattered)(TINY), "cancellation")


def test_complex_numbers_and_their_parts():
    def chord(x):
        turned = np.exp(1j * x)
        return turned.real - 1  # culprit

    assert_blames(ac.accuracy(chord)(np.sqrt(TINY)), "cancellation")
    assert ac.accuracy(lambda x: np.fft.ifft(np.fft.fft(x)).real)(FAR).ok


def test_scalars_that_are_cast_by_their_type_are_followed():
    def total(x):
        running = np.float16(0)
        for term in x:
            running = np.float16(running + term)  # culprit
        return running

    assert_blames(ac.accuracy(total)(np.full(1500, 0.1, np.float16)), "accumulation")


def test_scalars_as_arguments():
    def excess(a, b):
        return (a + b) - a  # culprit

    assert_blames(ac.accuracy(excess)(np.float32(1e6), np.float32(0.01)), "absorption")


def test_bfloat16_scalars_are_followed_into_an_array():
    x = np.linspace(1, 2, 4).astype(ml_dtypes.bfloat16)
    assert ac.accuracy(lambda x: x / x.sum())(x).ok


def test_arrays_made_from_nothing_are_followed():
    def versine():
        angles = linspace(1e-4, 1e-3, 8, dtype="float32")
        return 1 - np.cos(np.asarray(angles))  # culprit

    assert_blames(ac.accuracy(versine)(), "cancellation")
    assert (np.__class__, linspace) == (type(math), np.linspace)


def test_a_number_that_goes_through_python_is_followed():
    def through_python(x):
        first = float((x * x).mean())
        return (first - x.mean() ** 2).item()  # culprit

    assert_blames(ac.accuracy(through_python)(FAR), "cancellation")


@pytest.mark.needs("ecosystem")
def test_scipy_is_followed():
    from scipy import linalg

    def solved(matrix):
        return linalg.solve_triangular(linalg.cholesky(matrix), matrix[0] + 1)  # culprit

    assert_blames(ac.accuracy(solved)(linalg.hilbert(6).astype(np.float32)), "ill-conditioned")


def test_an_integer_that_a_near_tie_decided():
    def best(x):
        return (1 + x).argmax()  # culprit

    assert_blames(ac.accuracy(best)(np.float32([1e-9, 2e-9])), "near tie")
    assert ac.accuracy(best)(np.float32([1, 2])).ok


def test_the_same_infinity_is_no_error():
    assert ac.accuracy(lambda x: np.where(x > 1000, x / 3, -np.inf))(FAR).ok


# What cannot be compared


def test_a_program_in_float64():
    found = ac.accuracy(variance)(FAR.astype(np.float64))
    assert_skips(found, "computed in float64")
    assert math.isnan(found.error)
    assert math.isnan(found.digits)
    assert_skips(ac.accuracy(lambda x: (x / 3, np.arange(3) / 7))(FAR), "'result.1' is computed in")
    assert_skips(ac.accuracy(lambda x: x)(np.ones(3)), "float64")


def test_a_narrow_input_that_is_widened_at_once():
    found = ac.accuracy(lambda x: x.sum(dtype=np.float64))(FAR)
    assert str(found) == "ok: the result is the same as in float64"


def test_a_program_with_no_floats():
    assert_skips(ac.accuracy(lambda x: x + 1)(np.arange(3)), "no traced operation")


@pytest.mark.parametrize("is_one", [lambda x: (x == 1).all(), lambda x: np.array_equal(x, [1] * 8)])
def test_a_branch_that_goes_the_other_way(is_one):
    def branching(x):
        return x * 2 if is_one(1 + x / 1000) else x * 3

    assert_skips(ac.accuracy(branching)(TINY), "a branch or an index may go the other way")
    assert ac.accuracy(branching)(FAR[:8]).ok


def test_a_branch_on_a_python_number():
    def branching(x, limit):
        return x * 1.1 if float((1 + x).max()) > limit else x

    assert_skips(ac.accuracy(branching)(TINY / 1000, 1), "may go the other way")
    assert ac.accuracy(branching)(FAR / 3, 1).ok


def test_a_mask_that_selects_other_elements():
    assert_skips(ac.accuracy(lambda x: x[1 + x / 100 > 1])(TINY), "gives the shape [8] in float64")


def test_arithmetic_in_python():
    def scaled(x):
        return x / math.sqrt(abs(variance(x)))

    assert_skips(ac.accuracy(scaled)(FAR), "gave Python a rounded number")
    assert_skips(ac.accuracy(lambda x: float(x.sum()) / 3)(FAR), "not traced")
    assert_skips(ac.accuracy(lambda x: x / sum((x * x).tolist()))(FAR), "gave Python rounded")

    def used_twice(x):
        spread = variance(x)
        return x * math.cos(spread) + 0 * spread

    assert_skips(ac.accuracy(used_twice)(FAR), "gave Python a rounded number")


def test_a_number_that_is_only_logged():
    def logged(x, log, scale):
        log.append(float(x.mean()))
        return x * 0.3 * scale

    assert ac.accuracy(logged)(FAR, [], 0.7).ok


def test_code_that_is_not_traced():
    def untraced(x):
        return np.frombuffer(x.tobytes(), x.dtype)

    assert_skips(ac.accuracy(lambda x: np.exp(untraced(x)) - 1)(TINY), "not traced")
    assert_skips(ac.accuracy(lambda x: (np.exp(untraced(x)) - 1) / x)(TINY), "not traced")
    assert_skips(ac.accuracy(lambda x: (x / 3, object()))(TINY), "'result.1' is of type object")


def test_a_write_that_is_not_traced():
    def overwritten(x):
        y = x / 3
        memoryview(y)[0] = 5.0
        return y

    found = ac.accuracy(overwritten)(TINY)
    assert_skips(found, "has written to an array")
    assert found.culprits == ()


def test_the_bits_of_a_float():
    found = ac.accuracy(lambda x: ((x / 3).view(np.int32) >> 1).view(np.float32))(TINY)
    assert_skips(found, "reads the bits of float32 values as int32")


def test_a_nan_in_float64_too():
    assert_skips(ac.accuracy(lambda x: np.sqrt(-x))(TINY), "NaN in float64 too")


def test_too_many_operations(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_STEPS", 2)
    assert_skips(ac.accuracy(variance)(FAR), "more than 2 operations")


def test_a_fault_in_the_diagnosis_leaves_the_measurement(monkeypatch):
    monkeypatch.setattr(api, "find_culprits", None)
    found = ac.accuracy(variance)(FAR)
    assert found.error > found.rtol
    assert "arraycheck itself failed" in found.culprits[0].reason


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ac.accuracy(FAR), TypeError, "wraps a function"),
        (lambda: ac.accuracy(abs, rtol="1"), TypeError, "rtol must be a number"),
        (lambda: ac.accuracy(abs, rtol=0), ValueError, "positive"),
        (lambda: ac.accuracy(abs, rtol=math.nan), ValueError, "positive"),
        (lambda: ac.accuracy(lambda: None)(), TypeError, "returned None"),
        (lambda: ac.accuracy(lambda: {"a": "b"})(), TypeError, "no array in it"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


# Doing no harm


def test_the_call_has_its_effects_once():
    def step(state, rng):
        noise = rng.standard_normal(8, np.float32) + np.random.rand(8).astype(np.float32)
        state["w"] += noise
        state["last"] = np.exp(state["w"] * 1e-7) - 1
        state["calls"] += 1
        return state["last"]

    def outcome(function):
        np.random.seed(0)
        state, rng = {"w": np.ones(8, np.float32), "calls": 0}, np.random.default_rng(0)
        found = function(state, rng)
        if function is not step:
            assert found.culprits[0].op == "subtract"
            assert found.needs_wider
        assert type(state["last"]) is np.ndarray
        return pickle.dumps(state), rng.random(), np.random.rand()

    assert outcome(ac.accuracy(step)) == outcome(step)


def test_an_exception_comes_through_and_leaves_no_proxy():
    with pytest.raises(ZeroDivisionError):
        ac.accuracy(lambda x: np.zeros(1) + 1 // 0)(FAR)
    assert type(np) is type(math)


def test_numpy_keeps_its_identity_and_no_stand_in_is_left():
    kept = {}

    def function():
        import numpy

        kept["same"] = numpy is np is np.ones(1).__array_namespace__()
        kept["table"] = numpy.linspace(0, 1, 4, dtype=np.float32) / 3
        return kept["table"]

    assert ac.accuracy(function)().ok
    assert (kept["same"], type(kept["table"])) == (True, np.ndarray)


def test_another_thread_computes_as_before():
    made = []

    def other():
        start.wait()
        made.append(np.arange(3.0) * 2)

    def function(x):
        start.set()
        thread.join()
        return x / np.float32(3)

    start, thread = threading.Event(), threading.Thread(target=other, daemon=True)
    thread.start()
    assert ac.accuracy(function)(FAR).ok
    assert type(made[0]) is np.ndarray


# needs_wider


def place(function, offset):
    return f"test_numpy.py:{function.__code__.co_firstlineno + offset}"


def test_needs_wider_leaves_out_the_lines_that_are_not_needed():
    def gain(x):
        x = x * 1.1
        grown = np.exp(x)
        excess = grown - 1
        return excess / x

    found = ac.accuracy(gain)(TINY)
    assert [line.rpartition("/")[2] for line in found.needs_wider] == [
        place(gain, 2),
        place(gain, 3),
    ]
    assert "within rtol with these in float64" in str(found)


def test_needs_wider_takes_a_logarithmic_number_of_runs(monkeypatch):
    from arraycheck.precision import wider

    lines = ["def long(x):", *["    x = x * 1.001"] * 128, "    return np.log(1 + x)"]
    scope = {"np": np}
    exec(compile("\n".join(lines), "long.py", "exec"), scope)
    found = ac.accuracy(scope["long"])(TINY)
    runs, replay = [], wider.Replay
    monkeypatch.setattr(wider, "Replay", lambda *args: runs.append(args) or replay(*args))
    assert found.needs_wider == ("long.py:130",)
    assert len(runs) <= 3 + math.ceil(math.log2(129))


def test_needs_wider_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("arraycheck.precision.wider._QUIET_SECONDS", 0)
    assert ac.accuracy(variance)(FAR).needs_wider
    assert "needs_wider" in capsys.readouterr().err


def test_needs_wider_refuses_inputs_that_have_changed():
    x = FAR.copy()
    found = ac.accuracy(variance)(x)
    x -= 1000
    with pytest.raises(RuntimeError, match="an input has been written to since"):
        _ = found.needs_wider


def test_a_pickle_has_everything():
    found = ac.accuracy(variance)(FAR)
    copy = pickle.loads(pickle.dumps(found))
    assert (str(copy), copy.needs_wider) == (str(found), found.needs_wider)


def test_the_answer_is_the_same_if_few_values_can_be_kept(monkeypatch):
    expected = ac.accuracy(variance)(FAR).culprits[0].reason
    monkeypatch.setattr(lockstep, "_MIN_KEPT_BYTES", 0)
    assert ac.accuracy(variance)(FAR).culprits[0].reason == expected
