"""Monitoring a PyTorch loop that has not been changed for it.

- `backward_calls`, `updates` and `model` are the hooks, which tell `training` what the loop does.
- `recorder` keeps the work that leads up to an update, with the help of `snapshots`.
- `verdicts` decides on the update, together with the other `ranks`.
- For one that fails, `suspects` says what was measured, and `failures` when to report it.
  `diagnosis` runs the step again on the tape of `replay`, which follows the batch's `rows`.
"""
