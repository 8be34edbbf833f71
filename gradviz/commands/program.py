"""A cell or a script as the target of a check: code that runs in a namespace and leaves its names there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import Any

from gradviz.backends.protocol import Deferred, Target
from gradviz.errors import WrongValueError

Namespace = dict[str, Any]


class Program:
    """Its loss is `last_expression`, else the variable `loss` that it assigns."""

    def __init__(
        self,
        namespace: Namespace,
        statements: CodeType,
        last_expression: CodeType | None = None,
        quietly: Callable[[], AbstractContextManager[object]] = nullcontext,
        around_statements: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._namespace = namespace
        self._statements = statements
        self._last_expression = last_expression
        self._quietly = quietly
        self._around_statements = around_statements
        self._mentioned = {name for code in (statements, last_expression) if code for name in _names_in(code)}
        self._before = _Bindings(namespace, self._mentioned)
        # As the latest run left them. After a rerun they hold that run's model, which the user's names do not.
        self._names = namespace
        self._raised = False

    @property
    def target(self) -> Target:
        return Target(self._run, self._run_again, lambda: self._names)

    def defer(self, expression: str, flag: str) -> Deferred:
        """An option's value, evaluated once the code has had the chance to define its names."""

        def evaluate() -> object:
            try:
                return eval(expression, dict(self._names))
            except Exception as error:
                if self._raised:  # the code never got that far, and its own exception is the news
                    return None
                raise WrongValueError(
                    f"{flag} {expression} raised {type(error).__name__} ({error}): "
                    "give an expression over names that exist once the code has run."
                ) from None

        return Deferred(evaluate)

    def _run(self) -> object:
        namespace = self._namespace
        old_loss = namespace.get("loss")
        self._raised = False
        try:
            with self._around_statements():
                exec(self._statements, namespace)
            value = eval(self._last_expression, namespace) if self._last_expression else None
        except Exception:
            self._raised = True
            raise
        finally:
            self._names = dict(namespace)
        loss = namespace.get("loss")
        # A loss that an earlier cell left behind has nothing to do with this run.
        return loss if value is None and loss is not old_loss and not callable(loss) else value

    def _run_again(self) -> object:
        with self._quietly(), self._before.in_force():
            return self._run()


class _Bindings:
    """A namespace at one moment, with the contents of the lists, dicts and sets that the code mentions."""

    def __init__(self, namespace: Namespace, mentioned: set[str]) -> None:
        self._namespace = namespace
        self._values = dict(namespace)
        # `losses.append(loss)` rebinds no name.
        containers = [value for name in mentioned if type(value := namespace.get(name)) in (list, dict, set)]
        self._contents = _copies(value for value in containers if value is not namespace)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """In place, because the user's functions hold the very dict as their globals."""
        values, contents = dict(self._namespace), _copies(container for container, _ in self._contents)
        try:
            self._put(self._values, self._contents)
            yield
        finally:
            self._put(values, contents)

    def _put(self, values: Namespace, contents: list[tuple[Any, Any]]) -> None:
        for name in self._namespace.keys() - values.keys():
            del self._namespace[name]
        self._namespace.update(values)
        for container, items in contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)


def _copies(containers: Iterator[Any]) -> list[tuple[Any, Any]]:
    return [(container, container.copy()) for container in containers]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
