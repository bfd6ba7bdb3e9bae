"""Taking `shard_map` apart: each operation runs in a `shard_map` of its own.

Between them a value is one array, with a first axis for the shards.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from .calls import Run
from .equations import Context
from .recording import Held, Interpreter


def run(
    interpreter: Interpreter, params: dict[str, Any], operands: Sequence[Held], context: Context
) -> list[Held]:
    """Return the outputs of a `shard_map`."""
    mesh, manual = params["mesh"], params["newly_manual_axes"]
    stacked = jax.P(tuple(name for name in mesh.axis_names if name in manual))

    def mapped(function: Any, in_specs: Any, out_specs: Any) -> Run:
        compiled = jax.jit(
            jax.shard_map(
                function,
                mesh=mesh,
                in_specs=in_specs,
                out_specs=out_specs,
                axis_names=manual,
                check_vma=False,
            )
        )
        return lambda arrays: list(compiled(*arrays))

    def on_shards(run: Run, arrays: Sequence[Any]) -> Run:
        # Literals and constants have no axis for the shards.
        varies = [isinstance(x, jax.Array) for x in arrays]

        def each(*arrays: Any) -> list[Any]:
            return [
                y[None]
                for y in run([x[0] if v else x for x, v in zip(arrays, varies, strict=True)])
            ]

        return mapped(each, tuple(stacked if v else jax.P() for v in varies), stacked)

    def moved(function: Any, x: Held, before: Any, after: Any) -> Held:
        return interpreter.operation("reshard", mapped(function, (before,), after), [x], context)[0]

    split = functools.partial(moved, lambda x: [x[None]])
    inputs = [split(x, spec, stacked) for x, spec in zip(operands, params["in_specs"], strict=True)]
    outputs = dataclasses.replace(interpreter, on_shards=on_shards).jaxpr(
        params["jaxpr"], inputs, context
    )
    return [
        moved(lambda x: [x[0]], x, stacked, spec) if isinstance(x.array, jax.Array) else x
        for x, spec in zip(outputs, params["out_specs"], strict=True)
    ]
