"""A source, a worker and a consumer for streams."""

import anyio.lowlevel

from .data import ints, values


async def slowly(items):
    for item in items:
        await anyio.lowlevel.checkpoint()
        yield item


async def echo(scope, item):
    return (await values(await ints(scope, item)))[0]


async def collect(results):
    """Return each item's result, or the type of its error."""
    outcomes = []
    while True:
        try:
            outcomes.append(await anext(results))
        except StopAsyncIteration:
            return outcomes
        except Exception as error:
            outcomes.append(type(error))
