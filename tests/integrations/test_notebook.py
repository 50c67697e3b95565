"""The example notebook, in a real Jupyter kernel."""

import json
import re

import pytest

from ..helpers.device import IS_OCLGRIND
from ..helpers.paths import ROOT
from ..helpers.processes import run_python

NOTEBOOK = ROOT / "examples" / "notebook.ipynb"

# In a process of its own, since nbclient leaves an event loop and signal handlers behind.
EXECUTE = """
    import sys, nbclient, nbformat
    from traitlets.config import Config

    notebook = nbformat.read("in.ipynb", as_version=4)
    config = Config(KernelManager={"transport": "ipc", "ip": "kernel"})
    # The kernel may send one line of output in two messages.
    nbclient.execute(notebook, allow_errors=True, timeout=100, config=config, coalesce_streams=True)
    nbformat.write(notebook, "out.ipynb")
"""


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def test_it_is_stored_without_outputs():
    cells = code_cells(json.loads(NOTEBOOK.read_text()))
    assert {(len(cell["outputs"]), cell["execution_count"]) for cell in cells} == {(0, None)}


def sources():
    cells = ["".join(cell["source"]) for cell in code_cells(json.loads(NOTEBOOK.read_text()))]
    if IS_OCLGRIND:  # A simulator is too slow for the whole picture.
        return [cell.replace("[64:320, 144:400]", "[120:136, 230:246]") for cell in cells]
    return cells


def execute(cells, folder):
    """Run these sources as the notebook's cells, and return all that they show."""
    for module in ("ipykernel", "nbclient", "skimage"):
        pytest.importorskip(module)
    notebook = json.loads(NOTEBOOK.read_text())
    template = code_cells(notebook)[0]
    notebook["cells"] = [template | {"id": f"c{n}", "source": s} for n, s in enumerate(cells)]
    (folder / "in.ipynb").write_text(json.dumps(notebook))
    folders = ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    env = dict.fromkeys(folders, str(folder)) | {"JUPYTER_PLATFORM_DIRS": "1"}
    result = run_python(EXECUTE, env=env, cwd=folder)
    assert result.returncode == 0, result.stderr
    executed = code_cells(json.loads((folder / "out.ipynb").read_text()))
    return [as_text(output) for cell in executed for output in cell["outputs"]]


def as_text(output):
    if "image/png" in output.get("data", ()):
        return "a picture"
    return output.get("ename") or "".join(output.get("text") or output["data"]["text/plain"])


def test_it_runs_and_its_context_outlives_a_cell_that_fails_or_is_interrupted(tmp_path):
    *cells, closing = sources()
    added = [
        "def on_host(x):\n    return ndimage.convolve(x, np.outer(taps, taps), mode='nearest')\n"
        "expected = blurred.astype(float)\n"
        "for _ in range(30):\n    expected *= on_host(blurred / on_host(expected))\n"
        "np.allclose(restored, expected, rtol=1e-3)",
        "from skimage.restoration import wiener\n"
        "flat = np.ones((1, 1))\n"
        "expected = wiener(padded.astype(float), np.outer(taps, taps), 0.002, flat, clip=False)\n"
        "np.allclose(filtered, expected[margin:-margin, margin:-margin], atol=0.01)",
        "async with ctx.open_scope() as scope:\n    lost = await scope.zeros(4, 'f4')\n    1 / 0",
        "lost.closed",
        "import asyncio, signal\n"
        "async with ctx.open_scope() as scope:\n    lost = await scope.zeros(4, 'f4')\n"
        "    signal.raise_signal(signal.SIGINT)\n    await asyncio.Event().wait()",
        "np.array_equal(await estimate.read(), restored), lost.closed",
    ]
    last = "ctx.closed, ctx.statistics().live_resources"
    report, wiener_report, *shown = execute([*cells, *added, closing, last], tmp_path)
    before, after = map(float, re.findall(r"\d+\.\d", report))
    assert after < before
    if not IS_OCLGRIND:  # Its small picture is mostly edge, where the filter does badly.
        assert float(re.findall(r"\d+\.\d", wiener_report)[0]) < before
    assert shown == [
        "a picture",
        "True",
        "True",
        "ZeroDivisionError",
        "True",
        "CancelledError",
        "(True, True)",
        "(True, 0)",
    ]


@pytest.mark.parametrize("times", [3, pytest.param(100, marks=pytest.mark.soak_only)])
def test_any_cell_can_be_run_again_and_again(times, tmp_path):
    first, opening, *cells, closing = sources()
    # Thirty steps make 120 pictures, so without reuse even one run would pass this limit.
    opening = opening.replace("Context()", "Context(memory_limit=16 * blurred.nbytes)")
    assert "memory_limit" in opening
    script = [first] * times + [opening, "earlier = ctx"] + [opening] * times + ["earlier.closed"]
    script += [cell for cell in cells for _ in range(times)]
    script += ["ctx.refcount < 32", *[closing] * times]
    shown = execute(script, tmp_path)
    assert shown[1].startswith("The error has gone")
    assert shown[1 + times].startswith("The Wiener filter")
    each_once = [shown[1], shown[1 + times], "a picture"]
    assert shown == ["True", *[text for text in each_once for _ in range(times)], "True"]
