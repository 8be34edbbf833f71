"""The guards of one watched run: one for each framework that its steps may train in."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gradviz.backends import imported_watching
from gradviz.record.backend import Guard, Watching
from gradviz.record.request import Deferred, evaluated


class Guards:
    """Makes each guard when it is first needed, and knows which frameworks have taken a gradient."""

    def __init__(self, wrt: object, names: Callable[[], dict[str, object]]) -> None:
        # The code may yet have to build what a deferred `wrt` names, so the guards get it after the first step.
        self.is_wrt_due = isinstance(wrt, Deferred)
        self._wrt = wrt
        self._names = names
        self._made: dict[Watching, Guard] = {}
        self._in_use: dict[Watching, None] = {}  # an ordered set

    @property
    def has_seen_pass(self) -> bool:
        return bool(self._in_use)

    def for_step(self, is_other_code: bool) -> list[Guard]:
        """List those of the frameworks in use. For a first step, or for other code, those of all that are imported."""
        frameworks = imported_watching() if is_other_code or not self._in_use else list(self._in_use)
        for watching in frameworks:
            if watching not in self._made:
                wrt = None if self.is_wrt_due else evaluated(self._wrt)
                self._made[watching] = watching.make_guard(wrt, self._names)
        return [self._made[watching] for watching in frameworks]

    def concerned(self, among: Iterable[Guard]) -> list[Guard]:
        """Pick the guards whose framework has taken a gradient. Until one has, it may be any."""
        used = [self._made.get(watching) for watching in self._in_use]
        return [guard for guard in among if guard in used or not used]

    def note_use(self, guards: list[Guard]) -> None:
        """Note that the frameworks of these guards have taken a gradient."""
        self._in_use |= dict.fromkeys(watching for watching, guard in self._made.items() if guard in guards)

    def give_wrt(self) -> None:
        """Make the guards anew, now that `wrt` can be evaluated. A mistake in it is raised here."""
        self.is_wrt_due, self._made = False, {}
        self.for_step(is_other_code=False)
