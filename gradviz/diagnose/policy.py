"""What the user has declared intended."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

from gradviz.diagnose.results import Kind


@dataclass(frozen=True, slots=True)
class Policy:
    ignore: tuple[str, ...] = ()
    allow: frozenset[Kind] = frozenset()

    def ignores(self, parameter: str) -> bool:
        # Names such as "w[0]" are not globs for themselves.
        return any(parameter == glob or fnmatchcase(parameter, glob) for glob in self.ignore)
