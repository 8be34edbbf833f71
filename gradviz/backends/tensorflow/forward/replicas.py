"""Mirrored strategies run each replica in a thread of its own, one thread at a time. The hooks follow them there."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.capture import Capture
from gradviz.record.cpython.patches import Patches
from gradviz.record.rehearsal.loops import LoopNotes
from gradviz.trace.model import Scope

# What the hooks know about the running code, and so differs from replica to replica.
_PER_THREAD = ("loops", "tapes", "is_recording", "during", "derivative_of", "stack", "enclosure", "opened_functions")


def current_replica() -> int | None:
    """Give the running replica's number within this process. None unless there are several."""
    return internals.replica_of(threading.current_thread())


def has_other_workers(strategy: Any) -> bool:
    """Say whether some of a strategy's replicas are in other processes."""
    is_collective = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return bool(is_collective and strategy.num_replicas_in_sync > len(strategy.extended.worker_devices))


def follow_replicas(patches: Patches, around: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
    """Make the patches act in each replica's thread too, where its code runs inside `around`."""

    def start(original: Any, thread: Any) -> None:
        main = thread.main_fn

        def run(*args: Any, **kwargs: Any) -> Any:
            with patches.on_this_thread(), around():
                return main(*args, **kwargs)

        thread.main_fn = run
        original(thread)

    patches.wrap(*internals.START_REPLICA, start)


class _LaterNotes:
    """Collects a replica's passes and updates for the loop limit, which works in the thread that waits for them."""

    def __init__(self) -> None:
        self.notes: list[Callable[[LoopNotes], None]] = []

    def note_pass(self) -> None:
        self.notes.append(lambda loops: loops.note_pass())

    def note_update(self, parameters: Sequence[object] = (None,), optimizer: object = None) -> None:
        self.notes.append(lambda loops: loops.note_update(parameters, optimizer))


class Replicas:
    """Keeps the capture's state apart for the replicas, which take turns at each synchronisation."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._outside: dict[int, dict[str, object]] = {}  # by thread: the state of the code that started it
        self._scopes: dict[int, Scope | None] = {}
        self._later = _LaterNotes()

    def install(self, patches: Patches) -> None:
        follow_replicas(patches, self._as_replica)
        patches.wrap(*internals.MERGE_CALL, self._merge_call)
        patches.wrap(*internals.RUN_REPLICAS, self._run_replicas)

    def _run_replicas(self, original: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
        self._capture.run.loops.before_op()
        self._capture.has_other_workers |= has_other_workers(strategy)
        self._later = _LaterNotes()
        results = original(strategy, *args, **kwargs)
        for note in self._later.notes:
            note(self._capture.loops)
        return results

    @contextmanager
    def _as_replica(self) -> Iterator[None]:
        log = self._capture.log
        thread = threading.get_ident()
        replica = current_replica()
        self._outside[thread] = self._state()
        self._scopes[thread] = log.scope
        self._capture.loops = _LaterNotes() if replica else self._later  # only the first replica's are counted
        if replica is not None:
            log.scope = Scope(f"replica {replica}", "Replica", log.scope)
        try:
            yield
        finally:
            vars(self._capture).update(self._outside.pop(thread))
            log.scope = self._scopes.pop(thread)

    def _merge_call(self, original: Any, context: Any, merge: Any, args: Any, kwargs: Any) -> Any:
        capture = self._capture
        thread = threading.get_ident()
        own = self._state()
        scope = capture.log.scope

        def merge_as_this_replica_would(*args: Any, **kwargs: Any) -> Any:
            with capture.setting(is_recording=own["is_recording"]):
                return merge(*args, **kwargs)

        vars(capture).update(self._outside[thread])
        capture.log.scope = self._scopes[thread]
        try:
            return original(context, merge_as_this_replica_would, args, kwargs)
        finally:
            vars(capture).update(own)
            capture.log.scope = scope

    def _state(self) -> dict[str, object]:
        return {name: getattr(self._capture, name) for name in _PER_THREAD}
