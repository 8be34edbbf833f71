"""From the words on the command line to a command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from gradviz.errors import WrongValueError
from gradviz.frontends.options import FLAGS, SAVE, Flag, Request, unknown_option

_EXIT_STATUS = "Exit status: 0 if the report is ok, 1 for findings, 2 for a usage error, 130 if interrupted."
_DIFF = Flag("--diff", None, "print only the patches, as git apply takes them; all else goes to stderr")
_RUN_FLAGS = (*FLAGS, _DIFF)
_SHOW_FLAGS = (SAVE,)


@dataclass(frozen=True, slots=True)
class RunCommand:
    script: str
    arguments: list[str]
    request: Request
    diff: bool


@dataclass(frozen=True, slots=True)
class ShowCommand:
    file: str
    save: list[str]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise WrongValueError(f"{message[0].upper()}{message[1:]}: see {self.prog} --help.")


def parse(arguments: Sequence[str] | None) -> RunCommand | ShowCommand:
    given, extra = _parser().parse_known_args(arguments)
    options = _SHOW_FLAGS if given.command == "show" else _RUN_FLAGS
    if extra and extra[0].startswith("-"):
        raise unknown_option(extra[0].partition("=")[0], options, f"gradviz {given.command} --help")
    if extra:
        raise WrongValueError(f"gradviz show takes one file: leave out {extra[0]}, or put --save before it.")
    request = Request()
    for option in options:
        for value in getattr(given, option.keyword) or ():
            request.add(option, value)
    if given.command == "show":
        return ShowCommand(given.file, request.save)
    words = given.script[1:] if given.script[:1] == ["--"] else given.script
    if not words:
        raise WrongValueError("There is no script to check: write gradviz run [options] script.py [args].")
    diff = request.keywords.pop("diff", False)
    request.require_fit_for_watch()
    return RunCommand(words[0], words[1:], request, diff)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gradviz", description="Find where a gradient is cut, or a NaN is born.", epilog=_EXIT_STATUS)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{run,show}")
    run = commands.add_parser(
        "run",
        help="check a script, even one that crashes",
        usage="gradviz run [options] script.py [args]",
        description="Check a script in a child process. Its loss is its variable `loss`, unless it differentiates "
        "by itself. An EXPR is Python, evaluated among the script's names once it has run.",
        epilog=_EXIT_STATUS,
        allow_abbrev=False,
    )
    _add_options(run, _RUN_FLAGS)
    # One argument for both, since argparse would swallow a "--" that stands between two.
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script; all that follows is passed to it")
    show = commands.add_parser(
        "show", help="print a saved report or a journal", epilog=_EXIT_STATUS, allow_abbrev=False
    )
    show.add_argument("file", help="a .json report, or the journal of a process that died")
    _add_options(show, _SHOW_FLAGS)
    return parser


def _add_options(parser: argparse.ArgumentParser, options: Sequence[Flag]) -> None:
    for option in options:
        if option.value:
            parser.add_argument(
                option.name, dest=option.keyword, action="append", metavar=option.value, help=option.help
            )
        else:
            parser.add_argument(option.name, dest=option.keyword, action="append_const", const="", help=option.help)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"gradviz {version('jupyter-gradviz')}")
        parser.exit()
