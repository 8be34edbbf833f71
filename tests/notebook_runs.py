"""Running the notebooks. As a script, it stores their fresh outputs: `make notebooks`."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
_WIDGET = "application/vnd.jupyter.widget-view+json"


def executed(path):
    """Without what means nothing to a reader: widgets that need the kernel, and the frameworks' own logs."""
    notebook = nbformat.read(path, 4)
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, timeout=600, record_timing=False, store_widget_state=False)
        client.execute(cwd=folder, env=environment)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if _is_for_readers(output)]
    return notebook


def _is_for_readers(output):
    if output.output_type == "stream":
        return output.name == "stdout"
    if output.output_type == "error":  # in a cell that is tagged as raising
        return True
    return bool(output.get("data")) and _WIDGET not in output.data


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]) if sys.argv[1:] else NOTEBOOKS:
        nbformat.write(executed(path), path)
