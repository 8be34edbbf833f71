"""Drives a notebook and the widgets in it as a user would."""

import io
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nbformat
from PIL import Image
from playwright.sync_api import Browser, Locator, Page, expect

REPOSITORY = Path(__file__).parents[3]
SCREENSHOTS = REPOSITORY / "screenshots"

# Every piece of text in an SVG that overlaps another, or leaves its card or the picture.
MISPLACED_TEXT = """svg => {
    const texts = [...svg.querySelectorAll("text")].map(text => [text, text.getBoundingClientRect()]);
    const bad = [];
    texts.forEach(([text, box], at) => {
        const card = text.matches(".gv-title, .gv-detail") && text.closest(".gv-card")?.querySelector(".gv-face");
        const room = (card || svg).getBoundingClientRect();
        if (box.left < room.left || box.right > room.right || box.top < room.top || box.bottom > room.bottom)
            bad.push(`clipped: ${text.textContent}`);
        for (const [other, next] of texts.slice(at + 1)) {
            const across = Math.min(box.right, next.right) - Math.max(box.left, next.left);
            const down = Math.min(box.bottom, next.bottom) - Math.max(box.top, next.top);
            if (across > 1 && down > 3) bad.push(`overlap: ${text.textContent} / ${other.textContent}`);
        }
    });
    return bad;
}"""


def colour_of_picture(picture: Locator):
    """The commonest colour on the screen, which is the picture's background."""
    image = Image.open(io.BytesIO(picture.screenshot())).convert("RGB")
    return max(image.getcolors(image.width * image.height))[1]


@dataclass
class Server:
    browser: Browser
    url: str
    token: str
    root: Path

    def write(self, name, *cells):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(notebook, self.root / name)

    def open(self, name, application="lab/tree", scale=1):
        page = self.browser.new_page(viewport={"width": 1080, "height": 1100}, device_scale_factor=scale)
        page.set_default_timeout(60_000)
        page.goto(f"{self.url}{application}/{name}?token={self.token}&reset")
        return Notebook(page)


class Notebook:
    def __init__(self, page: Page):
        self.page = page
        self.wait_until_idle()
        if page.locator("#filebrowser").is_visible():
            self.command("application:toggle-left-area")

    def wait_until_idle(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status === 'idle' && {kernel}.connectionStatus === 'connected'")

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def run(self, code):
        """Add a cell at the end, run it, and return it."""
        self.page.evaluate(
            """source => {
                const notebook = jupyterapp.shell.currentWidget.content, model = notebook.model.sharedModel;
                model.addCell({cell_type: "code", source, metadata: {trusted: true}});
                notebook.activeCellIndex = model.cells.length - 1;
            }""",
            code,
        )
        self.command("notebook:run-cell")
        return self.cell(self.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex"))

    def cell(self, index):
        self.page.evaluate("index => jupyterapp.shell.currentWidget.content.scrollToItem(index, 'start')", index)
        return self.page.locator(f'.jp-Cell[data-windowed-list-index="{index}"]')

    def show(self, code):
        return Widget(self.run(code).locator(".gv-root"))

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


class Widget:
    def __init__(self, root: Locator):
        self.root, self.page = root, root.page
        self.canvas, self.verdict = root.get_by_role("tree"), root.locator(".gv-verdict")
        self.boxes, self.panel = root.get_by_role("treeitem"), root.get_by_role("tabpanel")
        self.selected = root.get_by_role("treeitem", selected=True)
        expect(self.canvas).to_be_visible()
        root.scroll_into_view_if_needed()

    @contextmanager
    def answered(self):
        """Waits, after the block, until the kernel has answered all that the block asked."""
        revision = self.root.get_attribute("data-revision")
        yield
        expect(self.root).not_to_have_attribute("data-revision", revision)
        expect(self.root).to_have_attribute("aria-busy", "false")

    def click(self, target):
        with self.answered():
            (self.root.get_by_role("button", name=target).first if isinstance(target, str) else target).click()

    def press(self, key):
        with self.answered():
            self.page.keyboard.press(key)

    def box(self, name):
        return self.root.get_by_role("treeitem", name=name).first

    def tab(self, name):
        self.root.get_by_role("tab", name=name).click()

    def table(self, name):
        rows = self.root.get_by_role("table", name=name).locator("tbody tr")
        return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")

    def export(self, extension, folder):
        self.root.get_by_text("Export").click()
        with self.page.expect_download() as download:
            self.root.get_by_role("button", name=extension.upper()).click()
        path = folder / download.value.suggested_filename
        download.value.save_as(path)
        return path

    def is_in_view(self, box):
        inner, outer = box.bounding_box(), self.canvas.bounding_box()
        return all(
            outer[start] <= inner[start] and inner[start] + inner[size] <= outer[start] + outer[size]
            for start, size in (("x", "width"), ("y", "height"))
        )

    def scale(self):
        return self.root.locator(".gv-world").evaluate("world => new DOMMatrix(world.style.transform).a")

    def misplaced_text(self):
        return self.root.locator(".gv-world svg").evaluate(MISPLACED_TEXT)

    def screenshot(self, name):
        self.page.mouse.move(0, 0)
        self.root.screenshot(path=SCREENSHOTS / f"{name}.png")
