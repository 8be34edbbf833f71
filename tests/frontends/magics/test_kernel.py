"""The magics in a real Jupyter kernel, which names its cells differently and can die."""

import json
import time
from contextlib import suppress
from queue import Empty

import pytest
from jupyter_client.manager import start_new_kernel
from support import fatal_op

import gradviz

PATIENCE = 180
WIDGET = "application/vnd.jupyter.widget-view+json"
SET_UP = """

import tensorflow as tf
%load_ext gradviz
w = tf.Variable([1.0, 2.0], name="w")
def broken():
    return tf.reduce_sum(tf.stop_gradient(w))
"""


class Kernel:
    def __init__(self, folder):
        self.folder = folder
        self.manager, self.client = start_new_kernel(startup_timeout=PATIENCE, cwd=str(folder))
        self.run(SET_UP)

    def run(self, text):
        """The cell's outputs, as (type of message, content)."""
        messages = []
        reply = self.client.execute_interactive(text, timeout=PATIENCE, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [(message["msg_type"], message["content"]) for message in messages]

    def evaluate(self, code):
        outputs = self.run(f"import json; print(json.dumps({code}))")
        return json.loads("".join(content["text"] for kind, content in outputs if kind == "stream"))

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    yield kernel
    kernel.close()


def test_the_report_is_a_widget_and_its_lines_are_the_cells(kernel):
    outputs = kernel.run("%gradcheck -o r broken()")
    shown = [content["data"] for kind, content in outputs if kind == "display_data"]
    assert sum(WIDGET in data for data in shown) == 1
    assert kernel.evaluate("str(r.findings[0].source)") == "Cell In[1], line 7"

    outputs = kernel.run("\n%%gradcheck -o r\n\nh = tf.stop_gradient(w)\ntf.reduce_sum(h)")
    number = next(content["execution_count"] for kind, content in outputs if kind == "execute_input")
    assert kernel.evaluate("str(r.findings[0].source)") == f"Cell In[{number}], line 4"


def test_progress_shows_while_compiling_and_then_goes(kernel):
    outputs = kernel.run("%gradcheck tf.function(lambda: tf.reduce_sum(w * w))()")
    progress = [
        content["data"]
        for _, content in outputs
        if content.get("transient", {}).get("display_id", "").startswith("gradviz-progress")
    ]
    assert "ompil" in progress[0]["text/plain"]
    assert progress[-1] == {}


def test_the_journal_of_a_dead_kernel_names_the_op_and_the_line(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        kernel.run(fatal_op.PREPARATION)
        kernel.client.execute(f"%%gradcheck --journal crash.journal\nh = w * 2\n{fatal_op.LINE}\ntf.reduce_sum(h)")
        deadline = time.monotonic() + PATIENCE
        while kernel.manager.is_alive() and time.monotonic() < deadline:
            with suppress(Empty):
                pytest.fail(f"the cell ended and the kernel lives: {kernel.client.get_shell_msg(timeout=0.1)}")
    finally:
        kernel.close()
    report = gradviz.load(tmp_path / "crash.journal")
    (finding,) = report.findings
    assert (finding.kind, report.nodes[finding.node].op) == ("crash", fatal_op.OP)
    assert (str(finding.source), finding.source.code) == ("Cell In[3], line 3", fatal_op.LINE)


def test_a_fix_is_tried_through_the_widgets_messages_and_put_into_a_cell(kernel):
    outputs = kernel.run("%gradcheck broken()")
    views = (content["data"].get(WIDGET) for kind, content in outputs if kind == "display_data")
    comm = next(filter(None, views))["model_id"]
    state = next(c["data"]["state"] for kind, c in outputs if kind == "comm_open" and c["comm_id"] == comm)
    assert state["_esm"] and state["summary"]["status"] == "error"

    request = {"method": "custom", "content": {"ticket": "1", "request": {"do": "try", "fix": 0}}}
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", {"comm_id": comm, "data": request}))
    while (data := kernel.client.get_iopub_msg(timeout=PATIENCE)["content"].get("data", {})).get("method") != "custom":
        pass
    assert data["content"]["whatIf"]["summary"]["status"] == "ok", data["content"]

    [payload] = kernel.client.execute_interactive("%gradfix", timeout=PATIENCE)["content"]["payload"]
    assert payload["text"] == SET_UP.replace("tf.stop_gradient(w)", "w").rstrip("\n")
