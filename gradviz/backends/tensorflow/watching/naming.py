"""The names of a watched step's variables, as a check would give them."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.layers import as_variable, is_layer, is_model, own_name, owned_variables
from gradviz.backends.tensorflow.log_types import TfVariable
from gradviz.backends.tensorflow.parameters import wrt_leaves
from gradviz.record.cpython.imports import FRONT_ENDS
from gradviz.record.source.names import named_objects, unique_name


class VariableNames:
    """Names variables on demand, since the first training step may be what builds the model."""

    def __init__(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> None:
        self._wrt = wrt
        self._user_names = names
        self._known: dict[int, str] = {}  # by id, for as long as the variable lives
        self._taken: dict[str, None] = {}
        self._asked: set[int] = set()  # of those in `wrt`
        self._counts: dict[str, int] = {}

    def note_asked(self, variables: Iterable[TfVariable]) -> None:
        """Note which of `wrt` got a gradient. Call it on every training step: a network may train only now and then."""
        if self._wrt is not None and len(self._asked) < len(self._wanted):
            self._asked.update(self._wanted.keys() & map(id, variables))

    def never_asked(self) -> list[str]:
        """Name those of `wrt` that no pass has given a gradient."""
        return [self.of(variable) for key, (_, variable) in self._wanted.items() if key not in self._asked]

    def of_parameter(self, variable: TfVariable) -> str | None:
        """Name the variable. None if `wrt` leaves it out."""
        return self.of(variable) if self._wrt is None or id(internals.first_copy(variable)) in self._wanted else None

    def of(self, variable: TfVariable) -> str:
        """Name a variable: by `wrt`, its layer, its own name or the user's, in that order."""
        variable = internals.first_copy(variable)
        if id(variable) not in self._known:
            given = self._wanted.get(id(variable), (None,))[0]
            by_layer, by_user, _ = self._found
            name = given or by_layer.get(id(variable)) or own_name(variable) or by_user.get(id(variable)) or "variable"
            name = unique_name(name, self._taken, self._counts)
            self._known[id(variable)], self._taken[name] = name, None
            weakref.finalize(variable, _forget, self._known, self._taken, id(variable))
        return self._known[id(variable)]

    def layer_type(self, variable: TfVariable) -> str | None:
        """Give the class of the layer that holds the variable."""
        return self._found[2].get(id(internals.first_copy(variable)))

    def optimizers(self) -> list[Any]:
        """List the Keras optimizers that the step can see."""
        objects = [found for _, found in named_objects([self._user_names()])]
        objects += [getattr(found, "optimizer", None) for found in objects if is_model(found)]
        kinds = tuple(sys.modules[name].optimizers.Optimizer for name in FRONT_ENDS if name in sys.modules)
        return [found for found in objects if issubclass(type(found), kinds)]

    @cached_property
    def _wanted(self) -> dict[int, tuple[str | None, Any]]:
        """The variables of `wrt` by id, each after the name that it has there."""
        leaves = () if self._wrt is None else wrt_leaves(self._wrt)
        return {id(leaf): (name, leaf) for name, leaf, _ in leaves if as_variable(leaf) is not None}

    @cached_property
    def _found(self) -> tuple[dict[int, str], dict[int, str], dict[int, str]]:
        """What the layers call their variables, what the user's code does, and the layers' classes."""
        objects = list(named_objects([self._user_names()]))
        owned = list(owned_variables(found for _, found in objects if is_layer(found)))
        return (
            {id(each.variable): each.name for each in owned},
            {id(as_variable(found)): name for name, found in reversed(objects)},
            {id(each.variable): type(each.layer).__name__ for each in owned if each.layer is not None},
        )


def _forget(known: dict[int, str], taken: dict[str, None], key: int) -> None:
    """Free a dead variable's name, so that one that each training step makes anew keeps the same name."""
    del taken[known.pop(key)]
