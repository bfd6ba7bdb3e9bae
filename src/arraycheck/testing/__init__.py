"""Assertions on arrays, and checks of a function on every backend, device and dtype.

The modules, from the simplest use to the hardest:

- `asserts` has `assert_finite` and `assert_close`. `values` brings any library's array to the host,
  `comparison` compares two within `tolerances`, and `messages` describes the difference.
- `accurate` has `assert_accurate`, which is `arraycheck.accuracy` as an assertion.
- `outputs` has `check_output`. `combinations` runs it for each backend and dtype, and fills in a
  `report`; `errors` has the ways that one combination ends early. `arguments` casts the inputs,
  `calls` runs the function through one of the `runners`, and `reference` judges the result.
- `gradients` has `check_grad`, which uses all of those. `derivatives` gets a backend's gradient.
  `precise_gradient` computes it in high precision to serve as the reference, and confirms it with
  `difference_check`, which is built on `central_differences`.

`fixture` has the value of the pytest fixture. The plugin itself is ``_arraycheck_pytest``.
"""

from .accurate import assert_accurate
from .asserts import assert_close, assert_finite
from .gradients import check_grad
from .outputs import check_output
from .report import Report

__all__ = [
    "Report",
    "assert_accurate",
    "assert_close",
    "assert_finite",
    "check_grad",
    "check_output",
]
