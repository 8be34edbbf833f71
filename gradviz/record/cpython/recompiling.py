"""Giving live functions the code of an edited source, and hearing whether that code runs."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType

from gradviz.record.cpython.heap import instances_of

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Witness:
    """Notes that a function has been called.

    It lies among the function's constants, since the profile and trace functions have other work, and a name would
    show in the user's module.
    """

    def __init__(self, name: str, line: int) -> None:
        self.name = name
        self.line = line
        self.has_run = False
        self.placeholder = f"<gradviz witness {id(self)}>"

    def note(self) -> None:
        self.has_run = True


def prepare(edited: Function, original: Function) -> Witness:
    """Make an edited function report its calls, and keep it a closure over all that the original closed over.

    Python lets a function take other code only with as many free variables. Naming one in dead code is enough.
    """
    witness = Witness(getattr(edited, "name", "lambda"), edited.lineno)
    dropped = "".join(f"{name}, " for name in sorted(_names_in(original) - _names_in(edited)))
    note = ast.parse(f"{witness.placeholder!r}.note() if 1 else ({dropped})", mode="eval").body
    for node in ast.walk(note):
        ast.copy_location(node, edited)
    if isinstance(edited, ast.Lambda):
        edited.body = ast.copy_location(ast.BoolOp(ast.Or(), [note, edited.body]), edited.body)
    else:
        edited.body.insert(int(ast.get_docstring(edited) is not None), ast.copy_location(ast.Expr(note), edited))
    return witness


def with_witnesses(code: CodeType, witnesses: Mapping[str, Witness]) -> CodeType:
    """Put each witness in the place of its placeholder, also in the functions that the code defines."""

    def filled(constant: object) -> object:
        if isinstance(constant, CodeType):
            return with_witnesses(constant, witnesses)
        return witnesses.get(constant, constant) if isinstance(constant, str) else constant

    return code.replace(co_consts=tuple(map(filled, code.co_consts)))


def witnesses_in(code: CodeType) -> list[Witness]:
    return [constant for each in (code, *nested_in(code)) for constant in each.co_consts if type(constant) is Witness]


def nested_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of each function, class and comprehension inside, in the order of the source."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_in(constant)


def signature_of(code: CodeType) -> tuple[object, ...]:
    """Give what is the same whenever the same function is compiled.

    The bytecode is not: it depends on what else was compiled with it, and IPython compiles statement by statement.
    """
    constants = [repr(each) for each in code.co_consts if not isinstance(each, CodeType | frozenset)]
    spans = {(start, end) for _, _, start, end in code.co_positions() if start is not None and end}
    is_lambda = code.co_name == "<lambda>"  # one line may hold several
    return code.co_qualname, code.co_names, code.co_varnames, *constants, max(spans, default=0) if is_lambda else None


def functions_from(filename: str) -> list[FunctionType]:
    """Search the heap for the functions of a file, whatever decorator, class or closure holds them."""
    return [each for each in instances_of(FunctionType) if each.__code__.co_filename == filename]


def _names_in(function: Function) -> set[str]:
    return {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
