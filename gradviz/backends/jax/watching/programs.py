"""What is known of each staged form of a jitted function. It holds for every watcher, so a new one starts warm."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gradviz.backends.jax import internals
from gradviz.backends.jax.vocabulary import plain_name, role_of
from gradviz.backends.jax.watching.hidden_losses import HiddenLoss
from gradviz.backends.jax.watching.labels import Places
from gradviz.backends.jax.watching.successors import Pair, successors
from gradviz.trace.roles import NEEDS_REGULAR_MATRIX


@dataclass(eq=False)
class Program:
    """A jitted function, as it was staged for one kind of arguments."""

    takes_gradient: bool
    has_matrices: bool
    has_effects: bool  # it writes a reference or calls `io_callback`, and so must not run twice
    successors: list[Pair]
    may_be_stale: bool = False  # a step has gone bad since it was staged, so its code may have been fixed
    # The rest is learnt from its tapped copy.
    passes: tuple[Places, ...] | None = None  # None until the copy has run
    is_tapped: bool = False  # the copy has anything to tell
    may_skip: bool = False  # it leaves the weights as they are after a bad gradient
    mini_steps: list[int] = field(default_factory=list)  # the results that count the calls since the last update
    excused: set[int] = field(default_factory=set)  # the results that were NaN or Inf in a healthy call
    hidden_loss: HiddenLoss | None = None  # set if a pass's loss is not among the results

    def excuse(self, results: set[int]) -> None:
        """Stop suspecting these results for being NaN or Inf, as they were in a healthy call. A loss stays suspect."""
        totals = self.hidden_loss.totals if self.hidden_loss else ()
        self.excused |= results - {places.loss for places in self.passes or ()} - {total.result for total in totals}


_PROGRAMS: WeakKeyDictionary[Any, Program] = WeakKeyDictionary()


def program_of(staged: Any) -> Program:
    """Give what is known of a closed jaxpr."""
    if staged not in _PROGRAMS:
        jaxpr = staged.jaxpr
        called = {each.params["name"] for each in internals.equations(jaxpr) if each.primitive is internals.JIT}
        has_matrices = any(role_of(plain_name(name)) in NEEDS_REGULAR_MATRIX for name in called)
        _PROGRAMS[staged] = Program(
            internals.takes_gradient(jaxpr),
            has_matrices,
            internals.has_effects_beyond_debugging(jaxpr),
            successors(jaxpr),
        )
    return _PROGRAMS[staged]


def constants_of(staged: Any) -> list[Any]:
    """List what a closed jaxpr and the jitted functions inside it close over, which its text leaves out."""
    return [*staged.consts, *internals.nested_constants(staged.jaxpr)]


def compute_the_same(one: Any, other: Any) -> bool:
    """Say whether two closed jaxprs have the same equations and constants."""
    if str(one) != str(other):
        return False
    ours, theirs = constants_of(one), constants_of(other)
    return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))


def _are_equal(one: Any, other: Any) -> bool:
    """Say whether two constants are one array, or NumPy arrays with the same elements."""
    return one is other or (isinstance(one, np.ndarray) and np.array_equal(one, other))
