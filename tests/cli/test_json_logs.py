"""``--json`` on logs has a fast writer of its own, which must give the values of the rows."""

import dataclasses
import json
import math
import random

import pytest

import arraycheck as ac
from arraycheck.cli import json_logs

from support.command import arraycheck, line, write_log


def as_json(x):
    text = json.dumps(dataclasses.asdict(x))
    return json.loads(text, parse_constant=lambda _: None)


@pytest.mark.parametrize("batch", [1, 64])
def test_every_field_of_every_row(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(json_logs, "_BATCH", batch)
    rng, a, b = random.Random(0), [], []
    peaks = [0.0, -0.0, 1e-320, 1e308, 9.999999e5, math.inf, math.nan]
    peaks += [10.0**power for power in range(-25, 35)]
    peaks += [rng.choice([-1, 1]) * 10 ** rng.uniform(-40, 40) for _ in range(150)]
    for i, peak in enumerate(peaks):
        fields = {"name": rng.choice(["", "w", "%22%0A%C3%A9%5C"]), "step": i // 9, "zeros": i % 3}
        fields |= rng.choice([{}, {"shape": "4x25", "line": i}, {"paddle": True}, {"nan": 1}])
        if rng.random() < 0.9:
            a.append(line(f"op{i}", peak, **fields))
        if rng.random() < 0.9:
            b.append(line(f"op{i}", peak * rng.choice([1, 1, 1.5]), **fields))
    a.append(line().replace("mean=1.000000e-01", "mean=1.23456789012e-01"))
    a, b = write_log(tmp_path / "a", a), write_log(tmp_path / "b", b)

    rows = ac.compare(a, b).rows
    assert {row.finding for row in rows} >= {None, "drift", "non-finite"}
    # By their text, so that -0.0 is not 0.0 and 1 is not 1.0.
    assert repr(arraycheck("compare", a, b, "--json").objects) == repr(list(map(as_json, rows)))
    records = list(map(as_json, ac.read_log(a)))
    assert repr(arraycheck("report", a, "--json").objects) == repr(records)
