"""`compare` claims only what it saw."""

import numpy as np
import pytest

import arraycheck as ac
from arraycheck.comparing import thresholds
from arraycheck.core.formatting import number

from support.command import line, write_log

ACCURACY = "arraycheck.accuracy(fn)(*args)"


def in_two_precisions(folder, function, x):
    for dtype in ("float64", "float32"):
        with ac.options(level="all", output_dir=folder / dtype):
            ac.watch(function)(x.astype(dtype))
    return ac.compare(folder / "float64", folder / "float32")


def test_a_cancellation_is_not_an_underflow(tmp_path):
    comparison = in_two_precisions(tmp_path, lambda x: (x + 1e8) - 1e8, np.array([0.954]))
    assert (comparison.first.op, comparison.first.finding) == ("subtract", "drift")
    assert comparison.first.reason.startswith("the max is 0.954 in a and 0 in b")
    assert ACCURACY in repr(comparison)


def test_matching_statistics_are_not_agreement(tmp_path):
    x = np.r_[np.linspace(1e-3, 2e-3, 5), np.linspace(0.1, 3, 1000)]
    text = repr(in_two_precisions(tmp_path, lambda x: (1 - np.cos(x)) / np.sin(x), x))
    assert text.startswith("The statistics match in all 4 paired records")
    assert "do not show an error in a few elements" in text
    assert ("agree" in text, ACCURACY in text) == (False, True)


@pytest.mark.parametrize(
    ("a", "b", "phase", "finding"),
    [
        ({"peak": 1e-5}, {"peak": 0.0, "zeros": 100}, "forward", "drift"),  # float16 holds 1e-5
        ({"peak": 1e-5}, {"peak": 0.0, "zeros": 100}, "backward", "underflow"),
        ({"peak": 0.5}, {"peak": 0.0, "zeros": 100}, "backward", "drift"),
        ({"peak": 0.5}, {"peak": 0.9, "zeros": 70}, "backward", "drift"),
        ({"peak": 0.5}, {"peak": 0.5, "zeros": 70}, "backward", "underflow"),
        ({"peak": 9e-6, "low": 5e-6}, {"peak": 9e-6, "low": 0, "zeros": 30}, "forward", "drift"),
    ],
)
def test_zeros_in_a_log(tmp_path, a, b, phase, finding):
    wide = write_log(tmp_path / "a", [line(**a, phase=phase)])
    narrow = write_log(tmp_path / "b", [line(**b, phase=phase, dtype="fp16")])
    assert ac.compare(wide, narrow).first.finding == finding
    assert ac.compare(narrow, wide).first.finding == finding


def test_only_elements_that_were_too_small_have_underflowed():
    assert ac.compare(np.array([0.954]), np.float32([0])).first.finding == "drift"
    assert ac.compare(np.float32([1e-40]), np.float32([0])).first.finding == "underflow"
    first = ac.compare(np.float32([1e-9, 1e-9, 1e-9, 0.5, 2]), np.float16([0, 0, 0, 0, 2])).first
    assert first.reason.startswith("float16 underflow: 3 of 5 nonzero values")


def test_a_reason_never_quotes_two_equal_numbers(tmp_path):
    a, b = (
        write_log(tmp_path / side, [line(peak=1.0, low=low, dtype="fp64")])
        for side, low in [("a", -0.5), ("b", -0.50001)]
    )
    assert ac.compare(a, b).first.reason.startswith("the min is -0.5 in a and -0.50001 in b")


def test_whole_columns_are_written_as_single_values_are():
    values = np.append(np.outer([1, 0.99996, -1.2345], 10.0 ** np.arange(-9, 9)), [0, np.nan])
    assert thresholds.numbers(values) == list(map(number, values.tolist()))
    assert thresholds.percents(values) == list(map(thresholds.percent, values.tolist()))


def test_an_early_drift_does_not_hide_a_later_nan(tmp_path):
    a = write_log(tmp_path / "a", [line(step=step) for step in range(40)])
    b = write_log(tmp_path / "b", [line(peak=1.01, step=s, nan=int(s > 30)) for s in range(40)])
    head, *details = repr(ac.compare(a, b)).splitlines()
    assert head == "The runs part at record 1 of 40: drift; NaN or Inf from record 32"
    assert "  record 32: mul, step 31, b has 1 NaN, and a has none" in details
    assert ACCURACY not in "".join(details)  # both runs are in float32
