"""Rows as JSON Lines and as CSV, and the files that the command writes.

A log may have millions of rows. So they come in batches of columns, and each column is encoded as a
whole, which avoids a dict and a call of `json.dumps` for each row.

Names in a log or a checkpoint are untrusted. In CSV, control characters are escaped, and text that
a spreadsheet would run as a formula gets a leading apostrophe.
"""

import contextlib
import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from ..core.atomic import new_file
from ..core.blocks import HostArray
from ..core.formatting import printable

# A list for each field. A dict of such lists is an object within each row.
ExportColumns = dict[str, Any]
_BATCH = 4096
# A cell also starts after a semicolon, for an Excel whose locale has a decimal comma.
_BEFORE_A_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[ "']*+[-=+@])""")


def batches(
    positions: HostArray, columns: Callable[[HostArray], ExportColumns]
) -> Iterator[ExportColumns]:
    """Fetch the rows at `positions`, a batch at a time."""
    return (columns(positions[at : at + _BATCH]) for at in range(0, len(positions), _BATCH))


def _encode_column(
    encode: Callable[[Any], Any], encode_floats: Callable[[list[Any]], list[Any]], column: list[Any]
) -> list[Any]:
    """Encode a column: its floats in one call, or else each distinct value once."""
    types = set(map(type, column)) - {type(None)}
    if types == {float}:
        return encode_floats(column)
    if len(types) > 1:  # 1, 1.0 and True would be the same key of the dict below
        return list(map(encode, column))
    return list(map({value: encode(value) for value in set(column)}.__getitem__, column))


def _json(value: object) -> str:
    if isinstance(value, (float, np.floating)):  # a longdouble keeps its digits
        return str(value) if np.isfinite(value) else "null"
    return str(value) if type(value) is int else json.dumps(value)


def json_floats(column: list[float | None]) -> list[str]:
    """Write each number as JSON, or null if it is not finite."""
    text = json.dumps(column)[1:-1].replace("-Infinity", "NaN").replace("Infinity", "NaN")
    return text.replace("NaN", "null").split(", ")


def json_lines(columns: ExportColumns) -> list[str]:
    """Write strict JSON, with null for what is not finite and for an object with no dtype."""
    encoded = []
    for column in columns.values():
        if isinstance(column, dict):
            objects = zip(json_lines(column), column["dtype"], strict=True)
            encoded.append([text if dtype else "null" for text, dtype in objects])
        else:
            encoded.append(_encode_column(_json, json_floats, column))
    template = "{" + ", ".join(f'"{name}": %s' for name in columns) + "}"
    return [template % row for row in zip(*encoded, strict=True)]


def _cell(value: object) -> object:
    if isinstance(value, str):
        return _BEFORE_A_FORMULA.sub("'", printable(value))
    if isinstance(value, tuple):
        return str(list(value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _float_cells(column: list[float | None]) -> list[float | None]:
    return [value if value is not None and math.isfinite(value) else None for value in column]


def write_csv(path: Path, rows: Iterable[ExportColumns]) -> None:
    """Write rows, with a column ``a.min`` for the field ``min`` of the object ``a``."""
    with text_file(path, "utf-8-sig") as file:  # without the mark, Excel does not read UTF-8
        writer = csv.writer(file)
        for number, columns in enumerate(rows):
            flat: ExportColumns = {}
            for name, column in columns.items():
                inner = column if isinstance(column, dict) else {"": column}
                flat |= {f"{name}.{key}".rstrip("."): values for key, values in inner.items()}
            if not number:
                writer.writerow(flat)
            cells = [_encode_column(_cell, _float_cells, column) for column in flat.values()]
            writer.writerows(zip(*cells, strict=True))


def refuse_overwriting(inputs: Iterable[Path], outputs: Iterable[Path | None]) -> None:
    """Raise if an output would replace an input or another output."""
    taken = {path.resolve() for path in inputs}
    for path in filter(None, outputs):
        place = path.resolve()
        if place in taken or (place.parent in taken and _may_be_read(path)):
            msg = f"{path} is an input or is named twice, and is not going to be overwritten"
            raise ValueError(msg)
        taken.add(place)


def _may_be_read(path: Path) -> bool:
    """Whether a file in an input directory would be read, as a log or as arrays."""
    from ..files.discovery import holds_arrays
    from ..logs.writer import PREFIX

    return path.name.startswith(PREFIX) or (path.is_file() and holds_arrays(path))


@contextlib.contextmanager
def text_file(path: Path, encoding: str) -> Iterator[TextIO]:
    """Write a file whole or not at all. A pipe or a device is written as it is."""
    if path.exists() and not path.is_file():
        with path.open("w", encoding=encoding, newline="") as stream:
            yield stream
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with new_file(path.resolve(), overwrite=True) as file:
        text = io.TextIOWrapper(file, encoding, newline="")
        yield text
        text.detach()
