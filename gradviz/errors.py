"""The errors that gradviz raises for misuse. A failure of the checked code is a result, never one of these."""


class UsageError(Exception):
    """gradviz was asked for something that it cannot do. The message says what to do instead."""


class WrongTypeError(UsageError, TypeError):
    """An argument has the wrong type."""


class WrongValueError(UsageError, ValueError):
    """An argument, or a file, has the right type and a value that cannot be used."""


class WrongStateError(UsageError, RuntimeError):
    """The request is fine, but not now or not here."""
