"""A real Jupyter server on this machine's loopback address, and a real Chromium."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager

from frontends.browser.driver import Server
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=60_000)


@contextmanager
def real_chromium():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found, args=QUIET)
        yield browser
        browser.close()


@contextmanager
def serving(command, is_ready, log, **options):
    """Runs a server for the length of the block, which begins once it is ready."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)
    try:
        deadline = time.monotonic() + 120
        while not is_ready():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def real_jupyter(chromium, python, folder, **variables):
    home, root = folder / "home", folder / "notebooks"
    root.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JUPYTER", "XDG"))}
    environment |= {"HOME": str(home), "JUPYTER_RUNTIME_DIR": str(home), **variables}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        f"--ServerApp.root_dir={root}",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    settings = home / ".jupyter/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
    log = home / "log"

    def is_ready():
        return "is running at" in log.read_text() and list(home.glob("jpserver-*.json"))

    with serving([python, "-m", "jupyterlab", *options], is_ready, log, env=environment):
        details = json.loads(next(home.glob("jpserver-*.json")).read_text())
        yield Server(chromium, details["url"], details["token"], root)
