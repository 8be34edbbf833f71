"""A cell or a script as the target of a check: code that runs in a namespace and leaves its names there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import CodeType, TracebackType
from typing import Any

import numpy as np

from gradviz.errors import WrongValueError
from gradviz.record.passes import pick_loss
from gradviz.record.readings import StepCall
from gradviz.record.rehearsal.files import diversion
from gradviz.record.rehearsal.objects.contents import keep_mapping
from gradviz.record.rehearsal.objects.reach import Code
from gradviz.record.request import Change, Deferred, Options, Target
from gradviz.record.source.files import is_user_file
from gradviz.record.source.last_expression import SHOWN

Namespace = dict[str, Any]


class Program:
    """Compiled code with its namespace.

    Its loss is `last_expression` if that is a tensor, else the variable `loss` that it assigns, else the tensor that
    `last_expression` shows.
    """

    def __init__(
        self,
        namespace: Namespace,
        statements: CodeType,
        last_expression: CodeType | None = None,
        quietly: Callable[[], AbstractContextManager[object]] = nullcontext,
        around_statements: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._namespace = namespace
        self._code = statements, last_expression
        self._quietly = quietly
        self._around_statements = around_statements
        self._bind_as_before = keep_mapping(namespace)
        # As the latest run left them. After a rerun they hold that run's model, which the user's names do not.
        self._names = namespace
        self._raised = False

    @property
    def target(self) -> Target:
        run, run_again = partial(self._run, *self._code), partial(self._run_again, *self._code)
        return Target(run, run_again, lambda: self._names, self._roots(*self._code), self._as_before, self._changed)

    @property
    def repeated_target(self) -> Target:
        """For code that the user has run already. The names keep what that run gave them, such as a trained model."""
        target = self.target
        return replace(target, call=partial(self._run_again, *self._code))

    @property
    def for_real(self) -> StepCall:
        """For `--watch`: it runs as plain code and gives its last value. Until it has made one step, it is the step."""
        return StepCall(
            self._run_for_real, names=self._namespace.copy, target=self.repeated_target, let_go=self._forget_start
        )

    def defer(self, expression: str, flag: str) -> Deferred:
        """Wrap an option's expression, to be evaluated once the code has had the chance to define its names."""

        def evaluate() -> object:
            try:
                return eval(expression, dict(self._names))
            except Exception as error:
                if self._raised:  # the code never got that far, and its own exception is what the report shows
                    return None
                raise WrongValueError(
                    f"{flag} {expression} raised {type(error).__name__} ({error}): "
                    "give an expression over names that exist once the code has run."
                ) from None

        return Deferred(evaluate)

    def _roots(self, *parts: CodeType | None) -> tuple[Code, ...]:
        return tuple(Code(code, self._namespace) for code in parts if code)

    def _changed(self, change: Change, options: Options) -> tuple[Target, Options]:
        code = change.recompiled(*self._code)
        run = partial(self._run_again, *code, change.bind_names)
        return Target(run, names=lambda: self._names, roots=self._roots(*code)), options

    def _forget_start(self) -> None:
        """Let go of what the names held before, such as the model of the cell's last run."""
        self._bind_as_before = lambda: None

    def _run_for_real(self) -> object:
        statements, last_expression = self._code
        try:
            with self._around_statements():
                exec(statements, self._namespace)
            return eval(last_expression, self._namespace) if last_expression else None
        finally:
            self._namespace.pop(SHOWN, None)

    def _run(self, statements: CodeType, last_expression: CodeType | None) -> object:
        namespace = self._namespace
        old_loss = namespace.get("loss")
        self._raised = False
        try:
            with self._around_statements():
                exec(statements, namespace)
            value = eval(last_expression, namespace) if last_expression else None
        except Exception:
            self._raised = True
            raise
        finally:
            shown = namespace.pop(SHOWN, None)
            self._names = dict(namespace)
        if _is_tensor(pick_loss(value)):
            return value
        loss = namespace.get("loss")
        # A loss that an earlier cell left behind has nothing to do with this run.
        if loss is not old_loss and not callable(loss):
            return loss
        return shown if _is_tensor(shown) else value

    def _run_again(
        self, statements: CodeType, last_expression: CodeType | None, bind_names: Callable[[], None] = lambda: None
    ) -> object:
        with self._as_before():
            bind_names()
            diversion.renew()
            return self._run(statements, last_expression)

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        """Bind all names as they were before the first run, and afterwards put the present ones back.

        The namespace is changed in place, since the user's functions hold that very dict as their globals.
        """
        with self._quietly(), ExitStack() as afterwards:
            afterwards.callback(keep_mapping(self._namespace))
            self._bind_as_before()
            yield


def from_the_users_code(error: BaseException) -> TracebackType | None:
    """Give the error's traceback without the frames that led to the user's code. All of it if it never got there."""
    traceback = error.__traceback__
    while traceback is not None and not is_user_file(traceback.tb_frame.f_code.co_filename):
        traceback = traceback.tb_next
    return traceback or error.__traceback__


def _is_tensor(value: object) -> bool:
    return hasattr(type(value), "dtype") and not issubclass(type(value), np.ndarray | np.generic)
