"""The manual's programs run, and its reference is complete."""

import re
import runpy
import warnings

import pyopencl as cl
import pytest

from ..helpers.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# No extra has these: pyvkfft compiles against OpenCL's headers, and torch is a large download.
OPTIONAL = re.compile(r"^(?:from|import) (pyvkfft|torch)\b", re.MULTILINE)


def programs():
    for page in PAGES:
        text = page.read_text()
        for number, block in enumerate(BLOCK.finditer(text), 1):
            # The blank lines make a traceback's line numbers those of the page.
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            yield pytest.param(source, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("source", list(programs()))
def test_a_python_block_runs_as_a_program(source, tmp_path, monkeypatch):
    for package in OPTIONAL.findall(source):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    program = tmp_path / "program.py"
    program.write_text(source)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # pyopencl's own builds warn of any log, and NVIDIA and Intel always write one.
        warnings.simplefilter("ignore", cl.CompilerWarning)
        runpy.run_path(str(program), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_python_block_escapes_the_run(page):
    text = page.read_text()
    fences = re.findall(r"^\s*(?:`{3,}|~{3,})\s*(?:\{code\S*\}\s*)?py", text, re.MULTILINE)
    assert len(fences) == len(BLOCK.findall(text))


@pytest.mark.parametrize("module", ["aclasync", "aclasync.ops", "aclasync.dask"])
def test_the_reference_has_every_public_name(module):
    public = pytest.importorskip(module).__all__
    sections = (ROOT / "docs" / "api.md").read_text().split(".. module:: ")
    (reference,) = [section for section in sections if section.startswith(f"{module}\n")]
    listed = re.findall(r"^\.\. auto(?:class|exception|function):: (\w+)", reference, re.MULTILINE)
    assert sorted(listed) == sorted(public)
