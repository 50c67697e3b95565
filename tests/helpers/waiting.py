"""Ways to run other tasks, and to wait for a state rather than a time."""

import contextlib

import anyio


async def until(condition):
    """Wait for a state. If it never comes, the test's timeout ends the wait."""
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(0.001)


async def settled():
    """Wait until every other task sleeps."""
    await anyio.sleep(0.001)  # on asyncio, the next line takes 0.1 s unless they do already
    await anyio.wait_all_tasks_blocked()


async def once(condition, *actions):
    """Call ``actions`` one by one after ``condition`` holds, each when all tasks have settled."""
    await until(condition)
    for action in actions:
        await settled()
        action()


def is_closing(thing):
    return "closing" in repr(thing)


@contextlib.asynccontextmanager
async def other_tasks():
    """A task group that is no scope's, from which a lone error comes bare."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as errors:
        if len(errors.exceptions) > 1:
            raise
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
