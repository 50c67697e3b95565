"""The example notebook, in a real Jupyter kernel."""

import json

import pytest

from ..helpers.paths import ROOT
from ..helpers.processes import run_python

NOTEBOOK = ROOT / "examples" / "notebook.ipynb"

# In a process of its own, since nbclient leaves an event loop and signal handlers behind.
EXECUTE = """
    import sys, nbclient, nbformat
    from traitlets.config import Config

    notebook = nbformat.read("in.ipynb", as_version=4)
    config = Config(KernelManager={"transport": "ipc", "ip": "kernel"})
    nbclient.execute(notebook, allow_errors=True, timeout=100, config=config)
    nbformat.write(notebook, "out.ipynb")
"""


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def test_it_is_stored_without_outputs():
    cells = code_cells(json.loads(NOTEBOOK.read_text()))
    assert {(len(cell["outputs"]), cell["execution_count"]) for cell in cells} == {(0, None)}


def test_it_runs_and_its_context_outlives_a_cell_that_fails_or_is_interrupted(tmp_path):
    pytest.importorskip("ipykernel")
    pytest.importorskip("nbclient")
    notebook = json.loads(NOTEBOOK.read_text())
    accidents = [
        "async with ctx.open_scope() as scope:\n    await scope.zeros(4, 'f4')\n    1 / 0",
        "import asyncio, signal\n"
        "async with ctx.open_scope() as scope:\n    await scope.zeros(4, 'f4')\n"
        "    signal.raise_signal(signal.SIGINT)\n    await asyncio.Event().wait()",
        "(await x.read()).tolist(), ctx.refcount",
    ]
    template = code_cells(notebook)[0]
    notebook["cells"][-1:-1] = [
        template | {"id": f"added-{n}", "source": source} for n, source in enumerate(accidents)
    ]
    (tmp_path / "in.ipynb").write_text(json.dumps(notebook))
    folders = ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    env = dict.fromkeys(folders, str(tmp_path)) | {"JUPYTER_PLATFORM_DIRS": "1"}
    result = run_python(EXECUTE, env=env, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    shown = [
        output.get("ename") or "".join(output.get("text") or output["data"]["text/plain"])
        for cell in code_cells(json.loads((tmp_path / "out.ipynb").read_text()))
        for output in cell["outputs"]
    ]
    assert shown == [
        "[0.0, 2.0, 4.0, 6.0]",
        "[0.0, 3.0, 6.0, 9.0]",
        "([0.0, 30.0, 60.0, 90.0], 2)",
        "ZeroDivisionError",
        "CancelledError",
        "([0.0, 3.0, 6.0, 9.0], 2)",
        "(True, 0)",
    ]
