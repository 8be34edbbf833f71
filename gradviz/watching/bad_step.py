"""The exception with which a watched run stops."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from gradviz.diagnose.shareable import shareable
from gradviz.render.text import render_text

if TYPE_CHECKING:
    from gradviz.report import Report

_ONLY_IN_THIS_PROCESS = ("variables", "_render_traceback_")


class BadStep(Exception):
    """A watched step went bad. The message says which state the weights are in.

    Attributes:
        step: Its number, from 0.
        report: A check of that very step.
        variables: If the loop was in a function, which the exception has ended: its variables from before the step.
    """

    __module__ = "gradviz"

    step: int
    report: Report
    variables: Mapping[str, object] = MappingProxyType({})

    @classmethod
    def _of(cls, report: Report, lost: str, steps_back: int = 0) -> BadStep:
        """Make the exception for a replay's report.

        `lost` is a sentence on what could not be undone, if anything. The undo went `steps_back` beyond this step.
        """
        incident = report._trace.incident
        assert incident is not None
        where = f" on {incident.worker}" if incident.worker else ""
        state = lost or _undone(incident.step, steps_back)
        text = render_text(*shareable(report._trace, report._diagnosis))  # a notebook or a pickle keeps the message
        bad_step = cls(f"At step {incident.step}{where}, {incident.fault}. {state}\n\n{text}")
        bad_step.step, bad_step.report = incident.step, report
        return bad_step

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the live variables, and for a reader who has seen no widget."""
        return (
            type(self),
            self.args,
            {name: each for name, each in vars(self).items() if name not in _ONLY_IN_THIS_PROCESS},
        )

    def _shorten_traceback(self) -> None:
        """Have IPython show one line in place of the traceback and the report, since the widget is on show."""
        notes = vars(self).setdefault("__notes__", [])  # the list itself, since more may be added
        headline = str(self).partition("\n")[0]
        self._render_traceback_ = lambda: [" ".join([f"BadStep: {headline}", *notes])]


def _undone(step: int, steps_back: int) -> str:
    """Say how far the run was taken back."""
    undone = f"The last {steps_back + 1} steps were undone." if steps_back else "The step was undone."
    return f"{undone} The weights are those from before step {step - steps_back}."
