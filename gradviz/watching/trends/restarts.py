"""A loop that begins again with another model, as in a sweep or a cross-validation."""

from __future__ import annotations

from collections.abc import Mapping
from weakref import WeakValueDictionary

from gradviz.record.rehearsal.objects.kinds import kind_of


class Restarts:
    """Follows the optimizers that one training loop can see. A new model's loss is no leap from the old one's."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._optimizers: WeakValueDictionary[str, object] = WeakValueDictionary()  # an old model may be freed

    def note(self, names: Mapping[str, object]) -> bool:
        """Take the loop's variables, and say whether one that held an optimizer now holds another."""
        optimizers = {name: value for name, value in list(names.items()) if kind_of(value).is_optimizer}
        is_replaced = any(self._optimizers.get(name) is not optimizers[name] for name in self._names & set(optimizers))
        self._names, self._optimizers = set(optimizers), WeakValueDictionary(optimizers)
        return is_replaced
