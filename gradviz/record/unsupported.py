"""What stands in for the backend of a framework whose version cannot be recorded.

Libraries import one another, so such a framework must not stand in the way of checking another's code. Code that uses
it is refused before it runs if its names show that, and else at the first use, since nothing could put its work back.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import reduce
from traceback import walk_stack
from typing import Any, NoReturn

from gradviz.errors import WrongStateError
from gradviz.record.backend import Interest
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading, StepCall
from gradviz.record.request import Options
from gradviz.record.run import Run
from gradviz.record.source.files import is_top_level, is_user_file
from gradviz.record.used_packages import packages_used_by

# Where a model runs, a gradient is taken or a variable is written. The paths are public, so they hold in any version.
_ENTRANCES = {
    "tensorflow": """
        GradientTape.__enter__ gradients __internal__.function.Function.__call__ compat.v1.Session.run
        __internal__.ops.BaseResourceVariable.assign
    """,
    "torch": "nn.Module.__call__ autograd.backward autograd.grad",
    "jax": "lax.add_p.__class__.bind",
    "pytensor": "graph.basic.Apply.__init__ compile.Function.__call__",
    "paddle": "nn.Layer.__call__ Tensor.backward grad autograd.backward static.Executor.run",
}
_NATIVE_HALVES = {"jax": "jaxlib"}  # the package of its arrays and compiled functions


class Unsupported:
    """Acts as the framework's `Backend` and as its `Watching`."""

    def __init__(self, framework: str, refusal: str) -> None:
        self.refusal = refusal
        self._framework = framework

    def make_recorder(self, run: Run) -> _Recorder:
        return _Recorder(self, run)

    def adapt(self, target: object, args: tuple[object, ...], options: Options) -> None:
        """Refuse a target that cannot be called and is the framework's, such as a symbolic loss."""
        if not callable(target):
            self.refuse_use_by([target])

    def without_old_traces(self) -> AbstractContextManager[object]:
        return nullcontext()

    def refuse(self, target: object, wrt: object) -> None:
        self.refuse_use_by([target, wrt])

    def make_guard(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> _Guard:
        return _Guard(self)

    def is_used_by(self, roots: Iterable[object]) -> bool:
        """Say whether the framework's modules, functions or objects are in reach of these."""
        return not packages_used_by(roots).isdisjoint({self._framework, _NATIVE_HALVES.get(self._framework)})

    def refuse_use_by(self, roots: Iterable[object]) -> None:
        if self.is_used_by(roots):
            self.raise_refusal()

    def raise_refusal(self) -> NoReturn:
        raise WrongStateError(self.refusal)

    def bar_entrances(self, patches: Patches, stop: Callable[[], NoReturn]) -> None:
        """Call `stop` in place of any use of the framework on this thread, until the patches are undone."""

        def barred(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if _is_importing_a_library() else stop()

        for path in _ENTRANCES[self._framework].split():
            *owners, name = path.split(".")
            with suppress(AttributeError):
                patches.wrap(reduce(getattr, owners, sys.modules[self._framework]), name, barred)


class _Recorder:
    """Records nothing. It ends a run that uses the framework, and then gives the refusal in place of answers."""

    def __init__(self, backend: Unsupported, run: Run) -> None:
        self._backend = backend
        self._run = run
        self._patches = Patches()
        self._was_used = False

    def __enter__(self) -> None:
        # Otherwise the code is importing the framework right now, and an error would leave that half done.
        if self._run.stacks.base is None:
            self._backend.refuse_use_by(self._run.target.roots or [self._run.target.call])
        self._backend.bar_entrances(self._patches, self._halt)

    def __exit__(self, *exception: object) -> None:
        self._patches.close()

    def interest(self, result: object) -> Interest:
        if self._was_used:  # the run was cut short, so no other framework's report of it would be true
            return Interest(encloses_others=True, owns_result=True, took_gradient=True, ops=sys.maxsize)
        return Interest(owns_result=self._backend.is_used_by([result]))

    def stop(self, result: object, error: BaseException | None) -> NoReturn:
        self._backend.raise_refusal()

    def _halt(self) -> NoReturn:
        self._was_used = True
        self._run.halt(self._backend.refusal)


class _Guard:
    """Refuses a training step that uses the framework. It never sees a pass, so it has nothing to keep or undo."""

    def __init__(self, backend: Unsupported) -> None:
        self._backend = backend

    @contextmanager
    def around(self, call: StepCall, reading: Reading) -> Iterator[None]:
        if reading.is_sampled:
            self._backend.refuse_use_by([call.function, call.args, call.kwargs])
        with Patches() as patches:
            self._backend.bar_entrances(patches, self._backend.raise_refusal)
            yield

    def undo(self, call: StepCall) -> None:
        """Do nothing, since it never finds a training step bad."""

    def accept(self) -> None:
        """Do nothing, since nothing was kept."""

    def team(self) -> None:
        """Give no team, since it never sees a pass."""


def _is_importing_a_library() -> bool:
    """Say whether a library's own top level makes the running call, as for a constant. That is no use by the code."""
    for frame, _ in walk_stack(sys._getframe()):
        if is_user_file(frame.f_code.co_filename):
            return False
        if is_top_level(frame.f_code):
            return True
    return False
