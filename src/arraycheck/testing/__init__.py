"""Assertions on arrays, and checks of a function on every backend, device and dtype."""

from .asserts import assert_close, assert_finite
from .gradients import check_grad
from .outputs import check_output
from .report import Report

__all__ = ["Report", "assert_close", "assert_finite", "check_grad", "check_output"]
