"""The numbers that are written in the source of the code that made a step."""

import dis
import functools
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from ..core.locations import is_users
from ..tracing.frames import OpContext

_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_DISPLAYS = ("BUILD_LIST", "BUILD_TUPLE")
_USES_AS_OPERAND = ("BINARY_", "COMPARE_")


def numbers_in(constants: Iterable[Any]) -> Iterator[Any]:
    """Yield the numbers among some constants, and in their tuples."""
    for x in constants:
        if type(x) in (int, float, complex):
            yield x
        elif type(x) is tuple:
            yield from numbers_in(x)


def codes_in_call(where: OpContext) -> list[CodeType]:
    """Return the user's functions that were running, without those that called `accuracy`."""
    codes = (code for code, _ in where.frames)
    inside = itertools.takewhile(
        lambda code: code.co_qualname != "accuracy.<locals>.measured", codes
    )
    return [code for code in inside if is_users(code.co_filename)]


@functools.lru_cache(256)
def listed_in(code: CodeType) -> tuple[Any, ...]:
    """Return the numbers that a function has between the brackets of a list or a tuple."""
    instructions = list(dis.get_instructions(code))
    displays = [_span(x) for x in instructions if x.opname in _DISPLAYS]
    found = []
    for load, following in itertools.pairwise(instructions):
        if load.opname in _LOADS and not following.opname.startswith(_USES_AS_OPERAND):
            start, end = _span(load)
            if type(load.argval) is tuple or any(a <= start and end <= b for a, b in displays):
                found.append(load.argval)
    return tuple(numbers_in(found))


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    at = instruction.positions or dis.Positions()
    return (at.lineno or 0, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0)
