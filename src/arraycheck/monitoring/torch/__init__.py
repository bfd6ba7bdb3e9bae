"""Monitoring a PyTorch loop that has not been changed for it.

`training` follows the loop, by way of `backward_calls`, `updates` and `model`, and has `verdicts`
decide on each update with the other `ranks`. A step that fails goes to `diagnosis`, which may run
it again on a tape: see `replay`.
"""
