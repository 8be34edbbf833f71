"""The rest of a magic's line: options first, then Python code, which no shell-style splitting may touch."""

from __future__ import annotations

import ast
import keyword
import re
from dataclasses import dataclass, field

from gradviz.errors import WrongValueError
from gradviz.frontends.options import EXPRESSION, FLAGS, Flag, Request, unknown_option

KEEP = Flag("-o", "NAME", "keep the report in the variable NAME")
MAGIC_FLAGS = (*FLAGS, KEEP)

_BY_FLAG = {option.name: option for option in MAGIC_FLAGS}
_FLAG = re.compile(r"--?[A-Za-z][\w-]*(?=[\s=]|$)")
_STRING = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_PYTHON_PIECE = re.compile(rf"{_STRING}|,\s*|.", re.DOTALL)
# No escapes: backslashes belong to Windows paths.
_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|(?!['"])((?:,\s+(?!-)|\S)*)""")


@dataclass(slots=True)
class MagicLine:
    request: Request = field(default_factory=Request)
    keep_as: str | None = None
    wants_help: bool = False
    code: str = ""  # always the very end of the line


def parse_magic_line(line: str, has_code: bool) -> MagicLine:
    """Split a line into options and code. `has_code` is for the line magic, where a minus may be arithmetic."""
    parsed = MagicLine()
    rest = line.strip()
    while match := _FLAG.match(rest):
        flag, after = match.group(), rest[match.end() :]
        if has_code and not flag.startswith("--") and _is_python(rest) and rest != "-o":
            break
        if flag == "--help":
            parsed.wants_help = True
            return parsed
        option = _BY_FLAG.get(flag)
        if option is None:
            raise unknown_option(flag, MAGIC_FLAGS, "%gradcheck?")
        value, rest = _split_value(option, after)
        if option is KEEP:
            parsed.keep_as = _variable_name(value)
        else:
            parsed.request.add(option, value)
    parsed.request.require_fit_for_watch()
    parsed.code = re.sub(r"^--(\s+|$)", "", rest)
    return parsed


def _split_value(option: Flag, text: str) -> tuple[str, str]:
    """Split the text after a flag into the flag's value and the rest."""
    if option.value is None:
        if text.startswith("="):
            raise WrongValueError(f"{option.name} takes no value: write it alone.")
        return "", text.lstrip()
    text = text.removeprefix("=").lstrip()
    if (next_flag := _FLAG.match(text)) and next_flag.group() in _BY_FLAG:
        return "", text
    if option.value == EXPRESSION:
        end = _end_of_expression(text)
        return text[:end], text[end:].lstrip()
    word = _WORD.match(text)
    if word is None:
        raise WrongValueError(f"The value of {option.name} has no closing quote: add it.")
    return word[1] or word[2] or word[3] or "", text[word.end() :].lstrip()


def _end_of_expression(text: str) -> int:
    """Find the first space that is outside brackets and strings, and follows no comma."""
    depth = 0
    for piece in _PYTHON_PIECE.finditer(text):
        if piece.group().isspace() and depth <= 0:
            return piece.start()
        depth += (piece.group() in "([{") - (piece.group() in ")]}")
    return len(text)


def _variable_name(value: str) -> str:
    if not value.isidentifier() or keyword.iskeyword(value):
        raise WrongValueError("-o takes the name of a variable for the report: write, for example, -o report.")
    return value


def _is_python(text: str) -> bool:
    try:
        ast.parse(text)
    except (SyntaxError, ValueError):
        return False
    return True
