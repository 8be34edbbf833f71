"""A loop's body as code of its own, which runs once. It keeps the lines and columns of the source."""

from __future__ import annotations
import __future__

import ast
import copy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, UnionType
from typing import Any, NamedTuple

from gradviz.record.cpython.recompiling import Function, nested_in
from gradviz.record.source.files import is_top_level

Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
# A function is among them, since its calls may be the steps of a loop that has no source, as that of `map`.
LoopNode = ast.For | ast.While | Comprehension | Function


@dataclass(frozen=True, slots=True, eq=False)
class LoopSyntax:
    """A loop in its source, with the innermost function and class that hold it."""

    node: LoopNode
    function: Function | None
    class_name: str

    @property
    def statements(self) -> list[ast.stmt]:
        """What each iteration runs."""
        node = self.node
        if isinstance(node, ast.For | ast.While | ast.FunctionDef | ast.AsyncFunctionDef):
            return node.body
        if isinstance(node, ast.DictComp):
            return [ast.copy_location(ast.Expr(part), part) for part in (node.key, node.value)]
        value = node.body if isinstance(node, ast.Lambda) else node.elt
        return [ast.copy_location(ast.Expr(value), value)]

    @property
    def is_at_top_level(self) -> bool:
        """Whether all its variables are global names."""
        return self.function is None and isinstance(self.node, ast.For | ast.While)

    @property
    def targets(self) -> set[str]:
        """The names that the header binds for each iteration."""
        headers = getattr(self.node, "generators", [self.node])
        return {name for each in headers if hasattr(each, "target") for name in _names(each.target, ast.Store)}

    def temporaries(self, last_line: int) -> set[str]:
        """Name the variables that an iteration makes anew, up to this line, before it reads them."""
        read, made = set[str](), set[str]()
        for part in _surely_run(self.statements, last_line):
            read |= _names(part, ast.Load | ast.Del)
            read |= {name for each in ast.walk(part) if isinstance(each, ast.AugAssign) for name in _names(each.target)}
            if isinstance(part, ast.Assign | ast.AnnAssign | ast.withitem):
                made |= _names(part, ast.Store) - read
        return made


class Origin(NamedTuple):
    """What a body was cut from."""

    code: CodeType
    loop: LoopSyntax


_origins: dict[int, Origin] = {}  # by the id of the body, since equal code may lie in two files


def origin_of(code: object) -> Origin | None:
    """Give None unless the code is the body of a loop."""
    return _origins.get(id(code))


def loops_in(tree: ast.AST) -> Iterator[LoopSyntax]:
    """Yield each loop and each function of a module."""
    todo: list[tuple[ast.AST, Function | None, str]] = [(tree, None, "_")]
    for node, function, class_name in todo:
        function = node if isinstance(node, Function) else function
        class_name = node.name if isinstance(node, ast.ClassDef) else class_name
        if isinstance(node, LoopNode):
            yield LoopSyntax(node, function, class_name)
        todo += [(child, function, class_name) for child in ast.iter_child_nodes(node)]


def compile_body(loop: LoopSyntax, origin: CodeType, filename: str) -> CodeType:
    """Compile one iteration of a loop of `origin`. The variables of a function become the body's free variables."""
    statements: list[Any] = [_Once(origin).visit(each) for each in copy.deepcopy(loop.statements)]
    body: list[ast.stmt] = [ast.While(ast.Constant(True), [*statements, ast.Break()], [])]
    module = ast.Module(body if loop.is_at_top_level else [_as_closure(body, loop, origin)], [])
    for node in ast.walk(module):
        if not hasattr(node, "lineno"):
            vars(node).update(lineno=loop.node.lineno, end_lineno=loop.node.lineno, col_offset=0, end_col_offset=0)
    flags = origin.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(module, filename, "exec", flags, dont_inherit=True)
    if not loop.is_at_top_level:
        code = next(each for each in nested_in(code) if each.co_name == "<body>")
    name = "<module>" if is_top_level(origin) else origin.co_name
    code = code.replace(co_name=name, co_qualname=origin.co_qualname)
    _origins[id(code)] = Origin(origin, loop)
    weakref.finalize(code, _origins.pop, id(code))
    return code


def _as_closure(body: list[ast.stmt], loop: LoopSyntax, origin: CodeType) -> ast.stmt:
    """Put the statements into a method of a class of the same name, so that private names are spelled as before."""
    variables = {*origin.co_varnames, *origin.co_cellvars, *origin.co_freevars} - {"__class__"}
    shared = sorted(filter(str.isidentifier, variables))
    declared = (node for node in ast.walk(loop.function or loop.node) if isinstance(node, ast.Global))
    in_module = sorted({name for node in declared for name in node.names} - variables)
    template = f"""
def outer({", ".join(shared)}):
    {"pass" if loop.class_name in variables else f"global {loop.class_name}"}
    class {loop.class_name}:
        def body():
            {f"nonlocal {', '.join(shared)}" if shared else "pass"}
            {f"global {', '.join(in_module)}" if in_module else "pass"}
"""
    outer = ast.parse(template).body[0]
    *_, method = (node for node in ast.walk(outer) if isinstance(node, ast.FunctionDef))
    for node in ast.walk(outer):
        vars(node).pop("lineno", None)
    method.name = "<body>"
    method.body += body
    return outer


def _names(node: ast.AST, use: type | UnionType = ast.expr_context) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}


def _surely_run(statements: list[ast.stmt], last_line: int) -> Iterator[ast.AST]:
    """Yield what runs on the way to a line, in order. A block is opened if it must run for that line to be reached."""
    for statement in statements:
        if statement.lineno > last_line:
            return
        block = getattr(statement, "body", None)
        if isinstance(statement, ast.With):
            yield from statement.items
        elif block and not isinstance(statement, Function) and last_line <= (block[-1].end_lineno or 0):
            yield from (part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr))
        else:
            yield statement
            continue
        yield from _surely_run(block or [], last_line)


class _Once(ast.NodeTransformer):
    """Rewrites what has a meaning only in the loop or in its function."""

    def __init__(self, origin: CodeType) -> None:
        self._first_argument = origin.co_varnames[:1]
        self._inner_loops = 0

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, Function | ast.ClassDef):
            return node
        is_loop = isinstance(node, ast.For | ast.While)
        self._inner_loops += is_loop
        node = self.generic_visit(node)
        self._inner_loops -= is_loop
        match node:
            case ast.Continue() if not self._inner_loops:
                return ast.copy_location(ast.Break(), node)
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                return ast.copy_location(ast.Pass(), node)
            case ast.AnnAssign(target, _, ast.expr() as value):  # a free variable may have no annotation
                return ast.copy_location(ast.Assign([target], value), node)
            case ast.Yield(value) | ast.YieldFrom(value):
                return value or ast.copy_location(ast.Constant(None), node)
            case ast.Call(ast.Name("super"), []):
                node.args = [ast.Name(name, ast.Load()) for name in ("__class__", *self._first_argument)]
        return node
