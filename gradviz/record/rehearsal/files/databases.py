"""SQLite databases. What the user's connections write stays in one transaction, which is rolled back.

A stand-in would not do: a connection may outlive the check, and other processes may write to the file meanwhile.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from threading import get_ident
from typing import Any, NoReturn

from gradviz.record.rehearsal.files.access import Access, shown
from gradviz.record.rehearsal.files.staying import is_in_cache
from gradviz.record.rehearsal.files.sweeper import Stamp, stamp_of
from gradviz.record.source.files import is_called_by_user

_FACTORY = 4  # its position among the arguments of `connect` after the database
_REFUSED_IN_A_TRANSACTION = ("journal_mode", "synchronous", "temp_store", "wal_checkpoint")


class Databases:
    """Holds the connections that the code reaches or opens itself, and notes what any other has changed."""

    def __init__(self, access: Access, halt: Callable[[str], NoReturn]) -> None:
        self._access = access
        self._halt = halt
        self._thread = get_ident()  # which rolls back, and may not use another thread's connection
        self._held: list[Callable[[], Any]] = []  # each gives its connection, or None once the code has dropped it
        self._written: set[str] = set()
        self._stamps: dict[str, Stamp] = {}

    def hold_back(self, connections: Iterable[Any]) -> None:
        """Hold connections from before the check."""
        for connection in connections:
            self._hold(partial(lambda kept: kept, connection))  # a plain connection allows no weak reference

    def connect(self, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        """Open a connection for the checked code. A library's is not held, since its pool may use several at once."""
        access, name = self._access, self._access.name_of(database)
        if name in self._written:
            self._halt(
                f"The run was stopped before it would have opened `{shown(name)}` again, since what it wrote there is "
                "held back: use one connection, or switch that code off for the check."
            )
        if name is None or is_in_cache(name):
            return original(database, *args, **kwargs)
        was_there = self._stamps.setdefault(name, access.alone(partial(_stamp_if_there, name)))
        if not access.alone(partial(os.path.isdir, os.path.dirname(name))):
            return original(access.reading(database), *args, **kwargs)
        if not was_there or not is_called_by_user() or len(args) > _FACTORY:
            return original(database, *args, **kwargs)
        connection = original(database, *args, **kwargs | {"factory": _referable(kwargs.get("factory"))})
        self._hold(weakref.ref(connection))
        return connection

    def roll_back(self) -> list[str]:
        """End the hold. Returns the databases that have changed all the same."""
        held, self._held = self._held, []
        for connection in filter(None, (each() for each in held)):
            with suppress(connection.Error):  # closed, which rolls back too
                # Only setting an authorizer makes SQLite forget a statement that was compiled to do nothing.
                connection.set_authorizer(lambda *_: sys.modules["sqlite3"].SQLITE_OK)
                connection.set_authorizer(None)
                connection.execute("ROLLBACK")
        return [name for name, stamp in self._stamps.items() if _stamp_if_there(name) != stamp]

    def _hold(self, reference: Callable[[], Any]) -> None:
        """Begin the transaction. Not if one is open, whose rows would be lost if the code closed the connection."""
        connection = reference()
        with suppress(connection.Error):  # closed, or another thread's
            cursor = connection.cursor()
            cursor.row_factory = None
            name = os.fsdecode(cursor.execute("PRAGMA database_list").fetchall()[0][2])  # empty if it is in memory
            if name and is_in_cache(name):
                return
            if name:
                self._stamps.setdefault(name, self._access.alone(partial(_stamp_if_there, name)))
            if not connection.in_transaction and get_ident() == self._thread:
                cursor.execute("BEGIN")
                connection.set_authorizer(partial(self._authorize, name))
                self._held.append(reference)

    def _authorize(self, name: str, action: int, subject: str | None, *_: object) -> Any:
        """Answer SQLite, which asks before it compiles a statement. What would end the transaction does nothing."""
        sqlite = sys.modules["sqlite3"]
        if name and action in (sqlite.SQLITE_INSERT, sqlite.SQLITE_UPDATE, sqlite.SQLITE_DELETE):
            self._written.add(name)
            self._access.hold_back(name)
        is_refused = action == sqlite.SQLITE_PRAGMA and str(subject).lower() in _REFUSED_IN_A_TRANSACTION
        return sqlite.SQLITE_IGNORE if is_refused or action == sqlite.SQLITE_TRANSACTION else sqlite.SQLITE_OK


@cache
def _referable(factory: Any) -> type:
    """Give a class of connections that allows weak references, so that one that the code drops is closed."""
    base = sys.modules["sqlite3"].Connection
    return type("Connection", (base,), {"__module__": "sqlite3"}) if factory in (None, base) else factory


def _stamp_if_there(path: str) -> Stamp:
    return stamp_of(path) if os.path.lexists(path) else []
