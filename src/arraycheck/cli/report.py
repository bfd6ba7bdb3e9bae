"""``arraycheck report``."""

import argparse

from ..comparing.logs.summary import Summary
from ..comparing.messages import summary_lines
from . import exports, json_logs
from .terminal import COULD_NOT_CHECK, FINDINGS, SOUND, coloured, print_lines, print_problem


def run(options: argparse.Namespace) -> int:
    """Summarize a log."""
    exports.refuse_overwriting([options.run], [options.html, options.csv])
    summary = Summary(options.run)
    log = summary.log
    if summary.first or summary.failure_alert:
        status = FINDINGS
    elif log.remarks.gaps or not len(log):
        status = COULD_NOT_CHECK
    else:
        status = SOUND
    if options.json:
        print_lines(json_logs.of_run(summary))
    else:
        head, *lines = summary_lines(summary)
        print_lines([coloured(head, status), *lines])
    for gap in log.remarks.gaps:
        print_problem(gap, "warning")
    if options.csv is not None:
        exports.write_csv(options.csv, exports.batches(summary.order, summary.log.columns))
    if options.html is not None:
        from .page.render import summary_page

        with exports.text_file(options.html, "utf-8") as file:
            file.write(summary_page(summary, status))
    return status
