"""The block of `with watcher:`, which says so if the training in it is not being watched."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradviz.record.cpython.first_call import FirstCall
from gradviz.record.run import is_checking
from gradviz.watching.steps import Steps
from gradviz.watching.trainers.table import Library, around_entries, is_watched, watching
from gradviz.watching.warning import warn

_CALL_THE_WATCHER = "write `step = gradviz.watch(train_step)`, and call `step` in place of the function."


class Block:
    """Warns at most once: at the first sign that the code passes the watcher by, else at the end if no step ran."""

    def __init__(self, target: Any, library: Library | None, steps: Steps) -> None:
        self._target = target
        self._library = library
        self._steps = steps
        self._total_before = steps.total
        self._is_settled = is_checking()  # a check runs the steps by itself
        self._plain_call = FirstCall(target, self._note_plain_call) if library is None else None
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(around_entries(self._note_trainer))
            if self._library is not None:
                stack.enter_context(watching(self._target, self._library, self._steps))
            elif self._plain_call is not None and not self._is_settled:
                stack.callback(self._plain_call.close)
                self._plain_call.listen()
            self._stack = stack.pop_all()

    def __exit__(self, kind: object, *_: object) -> None:
        self._stack.close()
        if kind is not None:
            return
        if self._library is None:
            self._say(f"The watcher was not called in its block, so nothing was watched: {_CALL_THE_WATCHER}")
        else:
            self._say(
                f"The {type(self._target).__name__} took no step in this process and thread, so nothing was watched: "
                f"call its `{self._library.entry}` inside the block."
            )

    def note_call(self) -> None:
        """Note a call through the watcher, which is how a function is watched."""
        self._is_settled = True
        if self._plain_call is not None:
            self._plain_call.close()

    def _note_plain_call(self) -> None:
        if not is_checking():
            self._say(f"The function was called directly, so nothing is being watched: {_CALL_THE_WATCHER}")

    @contextmanager
    def _note_trainer(self, trainer: object, library: Library) -> Iterator[None]:
        if not is_watched(trainer):
            self._say(
                f"The {type(trainer).__name__} whose `{library.entry}` was called is not what the watcher was given, "
                "so nothing is being watched: pass that very object to gradviz.watch."
            )
        yield

    def _say(self, message: str) -> None:
        if not self._is_settled and self._steps.total == self._total_before:
            self._is_settled = True
            warn(message)
