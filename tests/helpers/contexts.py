"""The parts from which fixtures for contexts are made."""

import pytest

from aclasync import Context, Target

from .patches import force_staging


def options_for(flavour, monkeypatch):
    """Return the arguments for a ``Context`` of this flavour, and patch what the flavour needs."""
    if flavour == "staged":
        force_staging(monkeypatch)
    return {"target": Target.CPU} if flavour == "cpu" else {}


async def checked(context):
    """Yield the open context once, then check that closing it left nothing behind."""
    async with context:
        yield context
    left = context.statistics()
    assert (left.live_resources, left.pending_commands) == (0, 0)
    assert (left.bytes_in_use, left.bytes_pooled, left.bytes_pinned) == (0, 0, 0)


@pytest.fixture(scope="module")
def trio_only():
    return "trio"


def one_context(*flavours):
    """Return the fixtures ``anyio_backend``, ``root`` and ``scope`` for a module.

    Its tests share a context of each flavour, since opening one is slow on a GPU, and each gets
    a scope of its own.
    """

    @pytest.fixture(scope="module", params=flavours or ["device"])
    async def root(request, anyio_backend):
        with pytest.MonkeyPatch.context() as patch:
            async for context in checked(Context(**options_for(request.param, patch))):
                patch.undo()
                yield context

    @pytest.fixture
    async def scope(root):
        async with root.open_scope() as child:
            yield child

    return trio_only, root, scope


def built(source):
    """Return a fixture for ``source``, built once in the module's context."""

    @pytest.fixture(scope="module")
    async def program(root):
        return await root.build(source)

    return program
