"""`monitor`: a watchdog that stays in a training run.

Two drivers measure a step: `torch`, from hooks on a model and its optimizer, and `observing`, from
the arrays that the user passes. Both hand what they find to `run`, which knows no library. It keeps
the counts, applies the rules in `spikes` and `growth`, and writes to `outputs`.
"""
