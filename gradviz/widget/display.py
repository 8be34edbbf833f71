"""Showing a report in a notebook: where IPython runs, or in marimo."""

from __future__ import annotations

import sys
import uuid
from typing import Any

import IPython

from gradviz.trace.privacy import Redactor
from gradviz.widget.shown import Shown


def show(report: Shown) -> None:
    """Display a report: in a notebook as the widget, and elsewhere as text.

    A picture follows the widget as a second output, for readers without a kernel, since JupyterLab ignores a widget's
    own fallback.
    """
    shell: Any = IPython.get_ipython()  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
    if not hasattr(shell, "kernel"):
        print(report)
        return
    from gradviz.widget.bridge import FlowWidget
    from gradviz.widget.saved_picture import saved_picture
    from gradviz.widget.session import Session

    name = f"gradviz-still-{uuid.uuid4().hex}"

    def publish_picture(update: bool = True) -> None:
        shell.display_pub.publish(saved_picture(session, name), transient={"display_id": name}, update=update)

    try:
        session = Session(report)
        widget = FlowWidget(session, name, publish_picture)
    except Exception as error:
        print(_in_words(report, error))
        return
    data, metadata = widget._repr_mimebundle_() or ({}, {})
    shell.display_pub.publish({**data, "text/plain": Redactor()(repr(report))}, metadata)
    publish_picture(update=False)


def for_marimo(report: Shown) -> object:
    """Make the widget for a cell's output in marimo. Its notebooks store no outputs, so no picture follows."""
    from gradviz.widget.bridge import FlowWidget
    from gradviz.widget.session import Session

    try:
        return FlowWidget(Session(report), "gradviz-still", lambda: None)
    except Exception as error:
        return sys.modules["marimo"].plain_text(_in_words(report, error))


def _in_words(report: Shown, error: Exception) -> str:
    """Give the text of a report that could not be drawn, since the findings matter more than their picture."""
    return Redactor()(f"{report}\n\ngradviz could not draw this report ({type(error).__name__}: {error}).")
