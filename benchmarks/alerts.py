"""The monitor's warnings beside the 6-sigma rule, on the curves of `curves.py`.

The rules were tuned on seeds 0 and 1, so this uses others. Each seed takes a minute and a half.
"""

import logging
import re
import statistics
import sys

import curves
import numpy as np
import torch

import arraycheck as ac


def monitored(curve):
    """Return the monitor's alerts, with each peak given as the float16 that it would be."""
    monitor = ac.monitor()
    for step, (loss, norm) in enumerate(zip(curve.loss, curve.grad_norm, strict=True)):
        peaks = {name: np.float16(values[step : step + 1]) for name, values in curve.peaks.items()}
        monitor.observe(loss=loss, grad_norm=norm, outputs=peaks)
    return monitor.alerts


def six_sigma(curve):
    """Return the steps of OLMo's and MaxText's rule. Those in one burst count once, as ours do."""
    flagged = [
        step
        for step in range(64, len(curve.loss))
        for series in (curve.loss, curve.grad_norm)
        if series[step]
        > (window := series[max(0, step - 128) : step]).mean() + 6 * window.std(ddof=1)
    ]
    return [
        step for before, step in zip([-9, *flagged], flagged, strict=False) if step - before > 3
    ]


def report(runs):
    alerts = [monitored(curve) for curve in runs]
    rules = {
        "spike": [[x.step for x in found if x.kind == "spike"] for found in alerts],
        "growth": [[x.step for x in found if x.kind == "growth"] for found in alerts],
        "either": [[x.step for x in found] for found in alerts],
        "6σ": [six_sigma(curve) for curve in runs],  # noqa: RUF001
    }
    healthy = [i for i, c in enumerate(runs) if c.name in curves.HEALTHY and not c.planted]
    diverged = [i for i, c in enumerate(runs) if c.name in curves.DIVERGING and c.overflow]
    steps, planted = sum(len(runs[i].loss) for i in healthy), sum(len(c.planted) for c in runs)
    print(f"{len(healthy)} healthy runs of {steps:,} steps; {len(diverged)} that overflowed\n")
    print(
        "| rule | false alarms per 10,000 steps | corrupted batches found | overflows warned of | "
        "10 or more steps ahead | median lead, steps |\n|---|---|---|---|---|---|"
    )
    for name, found in rules.items():
        false = sum(len(found[i]) for i in healthy) / steps * 1e4
        caught = sum(len(set(c.planted) & set(at)) for c, at in zip(runs, found, strict=True))
        leads = [runs[i].overflow - found[i][0] if found[i] else 0 for i in diverged]
        print(
            f"| {name} | {false:.1f} | {caught} of {planted} | {sum(map(bool, leads))} | "
            f"{sum(lead >= 10 for lead in leads)} | {statistics.median(leads):.0f} |"
        )
    ratios = [
        int(re.search(r"about ([\d,]+) step", x.message)[1].replace(",", ""))
        / (runs[i].overflow - x.step)
        for i in diverged
        for x in [x for x in alerts[i] if x.kind == "growth"][:1]
    ]
    quartiles = ", ".join(f"{x:.1f}" for x in statistics.quantiles(ratios))
    print(f"\nThe steps left that growth gave, over the true number, in quartiles: {quartiles}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("arraycheck").setLevel(logging.ERROR)
    report([c for seed in sys.argv[1:] or (2, 3, 4) for c in curves.all_curves(int(seed))])
