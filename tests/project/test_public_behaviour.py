"""The behaviour tests use no private name, so they hold across a rewrite of what lies behind."""

import ast
import re

import pytest

from ..helpers.paths import ROOT

BEHAVIOUR = ROOT / "tests" / "behaviour"

PRIVATE = re.compile(r"(?<!\w)_(?!_\w+__\b)\w+")  # It has a leading underscore, and is no dunder.
PRIVATE_IN_TEXT = re.compile(r"(?<=[\w)\]]\.)_[a-zA-Z]\w*|aclasync import _\w+")
TAKES_A_NAME = re.compile(r"(get|set|del|has)attr|attrgetter|patch(\.object)?$")


def names_in(node):
    """Return the private names that one node of a syntax tree uses."""
    match node:
        case ast.Import(names=aliases):
            return PRIVATE.findall(" ".join(alias.name for alias in aliases))
        case ast.ImportFrom(module=module, names=aliases):
            return PRIVATE.findall(" ".join([module or "", *(alias.name for alias in aliases)]))
        case ast.Attribute(value=ast.Name(id="self" | "cl")):  # These are the test's or pyopencl's.
            return []
        case ast.Attribute(attr=name):
            return PRIVATE.findall(name)
        case ast.Constant(value=str(text)):  # This may be a dotted path, or a whole program.
            return PRIVATE_IN_TEXT.findall(text)
        case ast.Call(func=function, args=args) if TAKES_A_NAME.search(ast.unparse(function)):
            texts = [arg.value for arg in args[:2] if isinstance(arg, ast.Constant)]
            return [text for text in texts if PRIVATE.fullmatch(str(text))]
    return []


def private_names(code):
    return [(node.lineno, name) for node in ast.walk(ast.parse(code)) for name in names_in(node)]


def test_no_behaviour_test_uses_a_private_name():
    paths = {path.relative_to(BEHAVIOUR).as_posix(): path for path in BEHAVIOUR.rglob("*.py")}
    assert paths
    uses = [
        f"{file}:{line}: {name}"
        for file in sorted(paths)
        for line, name in private_names(paths[file].read_text("utf-8"))
    ]
    assert not uses, "use tests/helpers/knobs.py, or move the test to tests/internals"


@pytest.mark.parametrize(
    "code",
    [
        "import aclasync._core.order",
        "from aclasync._engine.lanes import SHARE",
        "from aclasync import _backend as backend",
        "ctx._runtime.driver",
        "self.ctx._runtime",
        "ops._plans[scope]",
        "monkeypatch.setattr('aclasync._memory.releases.IDLE_AGE', 0)",
        "monkeypatch.setattr(ops, '_describe', None)",
        "getattr(ctx, '_runtime')",
        "run_python('from aclasync._backend import host')",
        "run_python('from aclasync import _backend')",
        "run_python(f'print(ctx._runtime, {x})')",
    ],
)
def test_each_way_to_a_private_name_is_found(code):
    assert private_names(code)


def test_dunders_and_a_tests_own_names_are_not_private():
    assert not private_names("_kept = _helper(error.__cause__, self._array, '__kernel void k')")
