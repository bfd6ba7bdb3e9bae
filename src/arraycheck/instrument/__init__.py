"""What each library needs for probes, `watch`, `locate` and `guard`.

`reporting` and `tracing` know no array library. The subpackages here connect them to one each, and
are imported on first use through `adapters.libraries`. A subpackage's `hooks` module has the
`tracing.hooks.Hooks` that tells listeners of the library's operations. Its `probe` module, if it
has one, checks gradients.

How operations are intercepted depends on what the library offers:

- `torch` uses a dispatch mode, and `jax` a trace that sees each primitive.
- `numpy` and `cupy` have no global hook. They share `stand_ins`, which puts a subclass in place of
  each array.
- `plugin` serves a library from outside arraycheck, whose adapter does the intercepting.

A subpackage's `widening` module runs its operations again in a wider type, for `accuracy`. The
interface is in `widening` here.

`operands` separates a call's arrays from its other arguments, so that it can be run again on other
arrays. `jax_options` is outside `jax` because it is imported with arraycheck, whether or not JAX
is.
"""
