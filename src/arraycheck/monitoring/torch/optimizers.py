"""The monitored optimizers, their parameters by name, and a quick way to see a gradient change."""

import torch

from ...adapters.torch import private
from ...instrument.torch.distributed import is_dtensor
from .model import Model
from .updates import parameters_of

# For each parameter: None if it has no gradient, or else the gradient's id and its count of writes.
Marks = list[tuple[int, int | None] | None]


class Optimizers:
    """Optimizers, each known by its number. With none yet, the model's parameters are number 0."""

    def __init__(self, model: Model | None) -> None:
        self._model = model
        self.all: list[torch.optim.Optimizer] = []
        self._named: dict[int, tuple[list[int], dict[str, torch.Tensor]]] = {}

    def replaced_by(self, optimizer: torch.optim.Optimizer) -> int | None:
        """Return the one whose place another takes, by having all its parameters or only those."""
        new = set(map(id, parameters_of(optimizer)))
        olds = (set(map(id, parameters_of(one))) for one in self.all)
        return next((n for n, old in enumerate(olds) if old <= new or new <= old), None)

    def number_of(self, optimizer: object) -> int | None:
        """Return an optimizer's number, if it is one of these."""
        return next((number for number, one in enumerate(self.all) if one is optimizer), None)

    def ids(self) -> set[int]:
        """Return the ids of the parameters that they update."""
        return {id(x) for one in self.all for x in parameters_of(one)}

    def name_of(self, parameter: torch.Tensor) -> str | None:
        """Return the name of one of their parameters, or of one that the model has now."""
        name = next((name for name, x in self.weights().items() if x is parameter), None)
        return name or (None if self._model is None else self._model.path_of(parameter))

    def _parameters(self, number: int) -> list[torch.Tensor]:
        if self.all:
            return parameters_of(self.all[number])
        assert self._model is not None
        return list(self._model.root.parameters())

    def _numbers(self) -> range:
        return range(len(self.all) or 1)

    def weights(self, number: int | None = None) -> dict[str, torch.Tensor]:
        """Return the parameters of one optimizer or of all, by name, in the model's order."""
        if number is None:
            return {name: x for n in self._numbers() for name, x in self.weights(n).items()}
        parameters = self._parameters(number)
        ids = list(map(id, parameters))
        if number not in self._named or self._named[number][0] != ids:
            self._named[number] = ids, self._name(number, parameters)
        return self._named[number][1]

    def _name(self, number: int, parameters: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        wanted = set(map(id, parameters))
        known = {} if self._model is None else self._model.parameters()
        named = {name: x for name, x in known.items() if id(x) in wanted}
        wanted -= set(map(id, named.values()))
        groups = self.all[number].param_groups if self.all else []
        given = [n for g in groups for n in g.get("param_names") or [None] * len(g["params"])]
        whose = f" of optimizer {number}" if number else ""
        for place, (x, name) in enumerate(zip(parameters, given, strict=False)):
            if id(x) in wanted:
                # Each group may have its own "weight", and one that lost its key would go unread.
                is_free = name is not None and f"{name}{whose}" not in named
                named[f"{name if is_free else f'parameter {place}'}{whose}"] = x
        return named

    def marks(self) -> dict[int, Marks]:
        """Return what changes if a gradient is replaced, or written to other than by ``.data``."""
        return {
            number: [
                None if (x := weight.grad) is None else (id(x), private.version(x))
                for weight in self._parameters(number)
            ]
            for number in self._numbers()
        }

    def is_sharded(self) -> bool:
        """Whether any parameter is a DTensor."""
        classes = {type(x) for number in self._numbers() for x in self._parameters(number)}
        return any(map(is_dtensor, classes))
