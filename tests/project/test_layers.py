"""The rules between the packages, and between the code and the manual's account of it."""

import ast
import functools
import graphlib
import re

import pytest

from aclasync._core import states

from ..helpers.paths import ROOT

PACKAGES = [
    "_core",
    "_backend",
    "_engine",
    "_memory",
    "_runtime",
    "_resources",
    "_commands",
    "_checking",
    "_recordings",
    "_streams",
    "_scopes",
    "_executor",
]


@functools.cache
def private_modules():
    paths = [path for package in PACKAGES for path in (ROOT / "aclasync" / package).rglob("*.py")]
    return {
        path.relative_to(ROOT).with_suffix("").parts: ast.parse(path.read_text()) for path in paths
    }


def name_of(parts):
    return ".".join(parts).removesuffix(".__init__")


@functools.cache
def imports_of_private_modules(*, for_types=True):
    """Return the modules that each private module imports anywhere in its code."""
    graph, ours = {}, set(map(name_of, private_modules()))
    for parts, tree in private_modules().items():
        graph[name_of(parts)] = found = set()
        for statement in tree.body:
            if not for_types and ast.unparse(statement).startswith("if TYPE_CHECKING"):
                continue
            for node in ast.walk(statement):
                if isinstance(node, ast.Import):
                    found.update(alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    base = [*(parts[: -node.level] if node.level else ()), node.module]
                    module = ".".join(filter(None, base))
                    names = [f"{module}.{alias.name}" for alias in node.names]
                    found.update(name if name in ours else module for name in names)
    return graph


def test_every_private_module_is_in_one_of_the_packages():
    paths = (ROOT / "aclasync").glob("_[a-z]*")
    names = {path.stem for path in paths if path.is_file() or any(path.rglob("*.py"))}
    assert names == set(PACKAGES)


def test_a_package_imports_only_from_those_before_it():
    graph = imports_of_private_modules()
    assert "aclasync._core.errors" in graph["aclasync._backend.opencl.api"]
    for module, found in graph.items():
        allowed = PACKAGES[: PACKAGES.index(module.split(".")[1]) + 1]
        for name in found:
            assert not name.startswith("aclasync") or name.split(".")[1] in allowed, (module, name)


def test_imports_make_no_cycle():
    graph = imports_of_private_modules(for_types=False)
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a cycle.


@pytest.mark.parametrize("package", ["_core", "_backend", "_engine", "_memory"])
def test_the_lower_packages_have_no_cycle_even_for_types(package):
    graph = {
        module: found
        for module, found in imports_of_private_modules().items()
        if module.split(".")[1] == package
    }
    assert any(found & graph.keys() for found in graph.values())
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a cycle.


def test_only_the_back_end_goes_past_the_protocol():
    for module, found in imports_of_private_modules().items():
        inside = {name for name in found if name.startswith("aclasync._backend.opencl")}
        assert "._backend" in module or inside <= {"aclasync._backend.opencl.public"}, module


def test_the_core_has_no_thread_clock_file_or_async():
    for parts, tree in private_modules().items():
        if parts[1] == "_core":
            found = imports_of_private_modules()[name_of(parts)]
            assert not found & {"threading", "time", "os", "pathlib", "logging", "queue"}, parts
            assert not any(isinstance(node, ast.AsyncFunctionDef) for node in ast.walk(tree)), parts


def test_no_module_reads_anothers_private_attributes():
    not_ours = {"_getframe", "_replace", "_asdict", "_cl", "_exit", "_is_owned"}
    for parts, tree in private_modules().items():
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        for node in attributes:
            if re.match(r"_[a-z]", node.attr) and ast.unparse(node.value) not in (
                "self",
                "super()",
            ):
                assert node.attr in own | not_ours, (parts, node.lineno, node.attr)


@pytest.mark.parametrize(
    ("library", "importers"),
    [
        ("pyopencl", {"_backend.opencl"}),
        ("asyncio", {"_engine.loop", "_engine.detached"}),
        ("anyio", {"_engine.loop", "_engine.detached"}),
        ("trio", {"_engine.loop", "_engine.detached", "_core.errors"}),
    ],
)
def test_a_library_is_known_only_to_its_own_layer(library, importers):
    assert importers == {
        ".".join(module.split(".")[1:3])
        for module, found in imports_of_private_modules().items()
        if any(name.split(".")[0] == library for name in found)
    }


@pytest.mark.parametrize(
    ("heading", "names", "changes"),
    [
        ("A command is", states.COMMAND_STATES, states.COMMAND_CHANGES),
        ("A resource is", states.RESOURCE_STATES, states.RESOURCE_CHANGES),
    ],
)
def test_the_manual_shows_the_states_that_the_code_checks(heading, names, changes):
    text = (ROOT / "docs/architecture.md").read_text()
    rows = text[text.index(f"| {heading} |") :].split("\n\n")[0].splitlines()[2:]
    shown = {row.split("|")[1].strip(): row.split("|")[-2].strip() for row in rows}
    assert shown == {names[a]: ", ".join(names[b] for b in to) for a, to in changes.items()}
