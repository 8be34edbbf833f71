"""A report and a watcher in a real marimo server."""

import os
import re
import socket
import sys
from contextlib import contextmanager
from textwrap import indent

from frontends.browser.driver import REPOSITORY, SCREENSHOTS, Widget
from frontends.browser.launch import serving
from playwright.sync_api import expect

CELLS = (
    """import torch, gradviz
a, b, x = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1), torch.ones(8, 4)""",
    """def loss():
    return b(a(x).detach()).square().mean()""",
    "gradviz.check(loss)",
    """watcher = gradviz.watch(lambda: b(a(x)).sum().backward(), every=1)
for _ in range(3):
    watcher()
watcher""",
)


@contextmanager
def real_marimo(folder):
    """Serves the cells on this machine's loopback address, and gives the address of the page."""
    cells = "".join(f"\n@app.cell\ndef _():\n{indent(cell, '    ')}\n    return\n" for cell in CELLS)
    (folder / "notebook.py").write_text(f"import marimo\n\napp = marimo.App()\n{cells}")
    settings = '[display]\ntheme = "dark"\n[runtime]\nauto_instantiate = true\n'
    (folder / ".marimo.toml").write_text(settings)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "marimo", "edit", "notebook.py", "--headless", "--no-token", f"--port={port}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG")}
    environment |= {"HOME": str(folder), "PYTHONPATH": str(REPOSITORY), "MARIMO_SERVER_SKIP_UPDATE_CHECK": "1"}
    with serving(
        [*command, "--host=127.0.0.1"], lambda: is_listening(port), folder / "log", cwd=folder, env=environment
    ):
        yield f"http://127.0.0.1:{port}/"


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_a_report_is_the_live_widget_and_a_watcher_its_plot(chromium, tmp_path):
    with real_marimo(tmp_path) as address:
        page = chromium.new_page(viewport={"width": 1200, "height": 1700})
        page.goto(address)
        widget = Widget(page.locator(".gv-root"))
        expect(widget.root).to_have_class(re.compile("gv-dark"))
        expect(page.get_by_alt_text("Gradient norms by layer and step")).to_be_visible()
        page.screenshot(path=SCREENSHOTS / "marimo.png")
        expect(widget.panel.locator("u")).to_have_text("a(x).detach()")

        widget.root.get_by_role("tab").first.focus()
        page.keyboard.press("ArrowRight")
        expect(widget.root.get_by_role("tab").nth(1)).to_be_focused()
        page.keyboard.press("ArrowLeft")

        widget.click("Let the gradient through")
        expect(widget.root.locator("header")).to_contain_text(re.compile("what if.*Gradients flow"))
        page.close()
