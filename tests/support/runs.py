"""Logs of imagined training runs, and the data of the page that is made from them."""

import json
import re

from .command import line


def diverging(steps, onset, factor, *, tensors=3):
    """Log layers h.0, h.1... From `onset` on, h.1 and those after it grow, until h.1 has an Inf."""
    lines = []
    for step in range(steps):
        for i in range(tensors):
            peak = (1 + i) * factor ** (max(step - onset, 0) * (i > 0))
            failed = (step, i) == (steps - 1, 1)
            lines.append(line("addmm", peak, name=f"h.{i}", step=step, inf=int(failed)))
    return lines


def page_data(path):
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text())[1])
    for name, cells in data["columns"].items():
        if isinstance(cells, dict):
            data["columns"][name] = [cells["texts"][code] for code in cells["codes"]]
    return data
