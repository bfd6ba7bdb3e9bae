"""``arraycheck compare``."""

import argparse

import numpy as np

from ..comparing.api import build_comparison
from ..comparing.logs.runs import RunTable
from ..comparing.messages import comparison_lines
from ..files.formats import raw
from . import exports, json_logs
from .terminal import COULD_NOT_CHECK, FINDINGS, SOUND, coloured, print_lines, print_problem


def run(options: argparse.Namespace) -> int:
    """Compare two logs or checkpoints, and print where they first differ."""
    exports.refuse_overwriting([options.a, options.b], [options.html, options.csv])
    dtype = None if options.dtype is None else raw.dtype_given(options.dtype)
    comparison = build_comparison(
        options.a, options.b, loss_scale=options.loss_scale, rtol=options.rtol, dtype=dtype
    )
    table = comparison._table
    status = SOUND if comparison.ok else FINDINGS
    # A finding in a log stands even if other parts of the log could not be compared.
    has_finding = comparison.first is not None or table.has_failure_alert
    if table.failures and (table.by_element or not has_finding):
        status = COULD_NOT_CHECK

    everything = np.arange(len(comparison.rows))
    if options.json and isinstance(table, RunTable):
        print_lines(json_logs.of_comparison(table))
    elif options.json:
        batches = exports.batches(everything, table.columns)
        print_lines(line for columns in batches for line in exports.json_lines(columns))
    else:
        head, *lines = comparison_lines(comparison)
        print_lines([coloured(head, status), *lines])
    for note in table.notes:
        print_problem(note, "passed over" if table.by_element else "warning")
    for failure in table.failures:
        print_problem(failure)
    if options.csv is not None:
        exports.write_csv(options.csv, exports.batches(everything, table.columns))
    if options.html is not None:
        from .page.render import comparison_page

        with exports.text_file(options.html, "utf-8") as file:
            file.write(comparison_page(comparison, (options.a, options.b), status))
    return status
