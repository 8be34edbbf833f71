"""What a watcher calls each gradient. A run may differentiate several networks, in one step or by turns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from gradviz.backends.jax.watching.labels import Norms, Sources
from gradviz.backends.jax.wrt_paths import Shapes, alignments, matching_paths


class GradientNames:
    """Names for gradients. A network is known by its sources, so one that has several losses is still one."""

    def __init__(self, wrt: Shapes) -> None:
        self._unclaimed = dict(wrt)
        self._follows_wrt = False  # until one of its paths has been met, every gradient is shown
        self._in_wrt: dict[Sources, dict[str, str]] = {}
        self._first_loss: dict[Sources, str] = {}
        self._owners: dict[str, set[tuple[str, str]]] = defaultdict(set)  # by path: the pytrees, with their losses

    def meet(self, labels: Iterable[Norms]) -> None:
        for label in labels:
            if label.sources and label.sources not in self._first_loss:
                self._add(label.sources, label.function)

    def is_by_inputs(self, sources: Sources) -> bool:
        """Say whether a pass is by a batch, as in an attack or a saliency map, and so trains nothing.

        JAX marks no array as a weight. It is taken for a batch if it is one bare array with rows, `wrt` does not name
        it, and the run also differentiates by a pytree.
        """
        if not _is_bare(sources) or len(sources[0][2]) < 2 or self._in_wrt.get(sources):
            return False
        return not all(map(_is_bare, self._first_loss))

    def names(self, sources: Sources) -> list[str | None]:
        """Name each source. None for those that `wrt` leaves out."""
        if self._follows_wrt:
            return [self._in_wrt[sources].get(path) for _, path, _ in sources]
        return [self._own_name(path, tree, self._first_loss[sources]) for tree, path, _ in sources]

    def _add(self, sources: Sources, loss: str) -> None:
        self._first_loss[sources] = loss
        for tree, path, _ in sources:
            self._owners[path].add((tree, loss))
        shapes = {path: shape for _, path, shape in sources}
        self._follows_wrt |= bool(alignments(shapes, self._unclaimed))
        self._in_wrt[sources] = matching_paths(sources[0][0], shapes, self._unclaimed)
        for path in self._in_wrt[sources].values():
            del self._unclaimed[path]

    def _own_name(self, path: str, tree: str, loss: str) -> str:
        """Give the path. Where two networks share it, put their pytree's name first, or else their loss's."""
        owners = self._owners[path]
        if len(owners) == 1:
            return path
        is_told_by_tree = sum(name == tree for name, _ in owners) == 1
        return f"{tree if is_told_by_tree else loss}/{path}"


def _is_bare(sources: Sources) -> bool:
    """Say whether they are one array in no container, which has its own name for a path."""
    return len(sources) == 1 and sources[0][0] == sources[0][1]
