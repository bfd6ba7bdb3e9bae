"""Finding every number that an ONNX model stores.

Weights are usually the initializers of the main graph. They may also be attributes of nodes, and
either may be inside a loop, a branch, a function or the graphs for training.
"""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

# With these, a lone infinity is a bound or the filling of a mask, and is there on purpose.
_TAKE_INFINITY = frozenset(
    "Where Clip Pad Max Min Equal Less LessOrEqual Greater GreaterOrEqual".split()
)


class Constant(NamedTuple):
    """A `TensorProto`, or the NumPy value of an attribute that holds floats."""

    name: str
    value: Any
    is_literal: bool = False  # whether it is a single number from the model's code, not a weight


def constants(model: Any) -> Iterator[Constant]:
    """Yield the constants of a model. Those of an inner graph are named after its node."""
    yield from _of_graph(model.graph, "")
    for function in model.functions:
        yield from _of_nodes(function.node, f"{function.name}.")
        for default in function.attribute_proto:
            yield from _of_attribute(default, f"{function.name}.{default.name}")
    for number, training in enumerate(model.training_info):
        for stage in ("initialization", "algorithm"):
            yield from _of_graph(getattr(training, stage), f"training_info.{number}.{stage}.")


def _of_graph(graph: Any, prefix: str) -> Iterator[Constant]:
    users = collections.defaultdict(set)
    for node in graph.node:
        for name in node.input:
            users[name].add(node.op_type)
    for tensor in graph.initializer:
        # Optimizers turn the constants of the code into initializers. Their use tells them apart.
        is_bound = tensor.name in users and users[tensor.name] <= _TAKE_INFINITY
        yield Constant(prefix + tensor.name, tensor, is_bound and math.prod(tensor.dims) == 1)
    for sparse in graph.sparse_initializer:
        yield Constant(prefix + sparse.values.name, sparse.values)
    yield from _of_nodes(graph.node, prefix)


def _of_nodes(nodes: Iterable[Any], prefix: str) -> Iterator[Constant]:
    for node in nodes:
        output = next(iter(node.output), node.op_type)
        for attribute in node.attribute:
            is_value = node.op_type == "Constant"
            name = output if is_value else f"{node.name or output}.{attribute.name}"
            yield from _of_attribute(attribute, prefix + name)


def _of_attribute(attribute: Any, name: str) -> Iterator[Constant]:
    for field, value in attribute.ListFields():
        if field.name in ("f", "floats"):
            yield Constant(name, np.array(value, np.float32)[()])
        elif field.name == "t":
            yield Constant(name, value, math.prod(value.dims) == 1)
        elif field.name == "sparse_tensor":
            yield Constant(name, value.values)
        elif field.name == "g":
            yield from _of_graph(value, f"{name}.")
        elif field.name in ("tensors", "sparse_tensors"):
            for number, tensor in enumerate(value):
                yield Constant(f"{name}.{number}", getattr(tensor, "values", tensor))
        elif field.name == "graphs":
            for number, graph in enumerate(value):
                yield from _of_graph(graph, f"{name}.{number}.")
