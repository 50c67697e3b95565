"""An HTTP service that finds edges in pictures, with one OpenCL device shared by all requests.

    python examples/service.py
    curl --data-binary @picture.png http://127.0.0.1:8000/edges -o edges.png
    curl --data-binary @thumbnail.png http://127.0.0.1:8000/urgent -o edges.png
    curl http://127.0.0.1:8000/health

POST /edges is the bulk route, and /edges?blurs=100 finds coarser edges with more work.
POST /urgent is for small pictures. They pass the bulk work, and go to the device in batches.

Both take a PNG, JPEG or TIFF, and answer with a 16-bit PNG, or else with
    400  if the body is no such picture, or blurs is out of range
    408  if the body did not arrive in time
    413  if it has too many bytes, or too many pixels
    503  if too many requests are under way on that route
    504  if the result was not ready in time
"""

import argparse
import io
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import asdict, dataclass, fields

import uvicorn
from anyio import create_task_group, fail_after, sleep, to_thread
from batches import Batcher, StackDetector
from edges import EdgeDetector
from PIL import Image, UnidentifiedImageError
from pixels import Grey, from_pillow, to_png
from starlette import types as asgi
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from aclasync import Context

FORMATS = ("PNG", "JPEG", "TIFF")
BACKLOG = 0.005  # Urgent work finds this many seconds of bulk work in the driver, or two kernels.
GONE = 499  # the customary status for a client that has left, and so will never see it


@dataclass(frozen=True)
class Limits:
    timeout: float = 10.0  # seconds for the body to arrive, and as many for the result
    max_requests: int = 32  # on each route: arriving, waiting for memory, running or draining
    max_bytes: int = 32 << 20
    max_pixels: int = 16 << 20
    max_urgent_pixels: int = 256 << 10  # for an urgent picture, and for a batch of them
    max_blurs: int = 1000
    memory_limit: int = 512 << 20  # bytes of device memory for all requests together
    priority: int = 1  # of the urgent route; 0 turns priorities and the backlog off


class Service:
    """The context, and the ASGI endpoint that lends it to requests."""

    ctx: Context
    detector: StackDetector
    batcher: Batcher

    def __init__(self, limits: Limits, device: str | None = None) -> None:
        self.limits = limits
        self.device = device
        self.requests = Counter[str]()  # Each route has a count, so bulk cannot fill the other's.
        routes = [Route(path, self, methods=["POST"]) for path in ("/edges", "/urgent")]
        routes.append(Route("/health", self.health))
        self.app = Starlette(routes=routes, lifespan=self.lifespan)

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        limits = self.limits
        backlog = BACKLOG if limits.priority else None
        self.ctx = Context(device=self.device, memory_limit=limits.memory_limit, backlog=backlog)
        async with self.ctx, create_task_group() as tasks:
            self.detector = await StackDetector.create(self.ctx)
            # A reservation for more pixels than fit in this room would never be granted.
            room = limits.memory_limit - self.ctx.statistics().bytes_in_use
            self.max_pixels = min(limits.max_pixels, room // EdgeDetector.memory_for(1))
            self.batcher = Batcher(self.run_batch, min(self.max_pixels, limits.max_urgent_pixels))
            tasks.start_soon(self.batcher.serve)
            yield
            tasks.cancel_scope.cancel()

    async def health(self, request: Request) -> Response:
        await self.ctx.finish()  # no request uses this queue, but it raises if the device is lost
        about = {"device": self.ctx.cl_device.name, "requests": self.requests.total()}
        return JSONResponse(about | asdict(self.ctx.statistics()))

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        """Answer with what comes first: the result, the deadline or the client's leaving.

        A running kernel cannot be stopped, and a cancelled scope waits for it. So this is a plain
        ASGI endpoint, which can send its answer first and wait afterwards. Until the kernel has
        drained, a bulk request keeps its memory and counts against ``max_requests``.
        """
        request = Request(scope, receive)
        answered = False

        async def answer(outcome: Callable[..., Awaitable[Response]], *args: object) -> None:
            nonlocal answered
            try:
                response = await outcome(*args)
            except HTTPException as error:
                response = PlainTextResponse(error.detail, error.status_code)
            if not answered:
                answered = True
                await response(scope, receive, send)
                race.cancel_scope.cancel()

        route = scope["path"]
        handle = self.urgent if route == "/urgent" else self.bulk
        with self.admit(route):
            body = await self.read_body(request)
            async with create_task_group() as race:
                race.start_soon(answer, handle, request, body)
                race.start_soon(answer, self.time_out)
                race.start_soon(answer, self.see_off, request)

    @contextmanager
    def admit(self, route: str) -> Iterator[None]:
        if self.requests[route] >= self.limits.max_requests:
            raise HTTPException(503, "too many requests are under way", {"Retry-After": "1"})
        self.requests[route] += 1
        try:
            yield
        finally:
            self.requests[route] -= 1

    async def read_body(self, request: Request) -> bytes:
        limit = self.limits.max_bytes
        too_long = HTTPException(413, f"the body has more than {limit} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_long
        body = bytearray()
        try:
            with fail_after(self.limits.timeout):
                async with aclosing(request.stream()) as chunks:
                    async for chunk in chunks:  # a chunked body has no length to go by
                        body += chunk
                        if len(body) > limit:
                            raise too_long
        except TimeoutError:
            raise HTTPException(408, f"no whole body within {self.limits.timeout} s") from None
        except ClientDisconnect:
            raise HTTPException(GONE, "the client has left") from None
        return bytes(body)

    async def bulk(self, request: Request, body: bytes) -> Response:
        blurs, most = request.query_params.get("blurs", "1"), self.limits.max_blurs
        if not (re.fullmatch("[0-9]{1,9}", blurs) and 1 <= int(blurs) <= most):
            raise HTTPException(400, f"blurs must be a whole number from 1 to {most}")
        picture = await open_picture(body, self.max_pixels)
        # Requests queue here until their memory is free, and only then are they decoded.
        needed = EdgeDetector.memory_for(picture.width * picture.height)
        async with self.ctx.open_scope(reserve=needed) as scope:
            stack = (await decode(picture))[None]
            (edges,) = await (await self.detector.edges(scope, stack, int(blurs))).read()
        return await encode(edges)

    async def urgent(self, request: Request, body: bytes) -> Response:
        picture = await open_picture(body, self.batcher.max_pixels)
        return await encode(await self.batcher.submit(await decode(picture)))

    async def run_batch(self, stack: Grey) -> Grey:
        """The priority puts a batch ahead of the bulk requests, for memory and for the device."""
        needed, priority = EdgeDetector.memory_for(stack.size), self.limits.priority or None
        async with self.ctx.open_scope(reserve=needed, priority=priority) as scope:
            return await (await self.detector.edges(scope, stack, blurs=1)).read()

    async def time_out(self) -> Response:
        await sleep(self.limits.timeout)
        return PlainTextResponse(f"no result within {self.limits.timeout} s", 504)

    async def see_off(self, request: Request) -> Response:
        await request.receive()  # after the body, the only message is http.disconnect
        return Response(status_code=GONE)


async def open_picture(body: bytes, max_pixels: int) -> Image.Image:
    """Read only the header: a few bytes of PNG can stand for gigabytes of pixels."""
    with decoding():
        picture = await to_thread.run_sync(Image.open, io.BytesIO(body), "r", FORMATS)
    width, height = picture.size
    if width * height > max_pixels:
        raise HTTPException(413, f"a picture of {width} x {height} pixels is too large")
    return picture


async def decode(picture: Image.Image) -> Grey:
    with decoding():
        return await to_thread.run_sync(from_pillow, picture)


async def encode(edges: Grey) -> Response:
    return Response(await to_thread.run_sync(to_png, edges), media_type="image/png")


@contextmanager
def decoding() -> Iterator[None]:
    """Blame the picture for what goes wrong in Pillow."""
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise HTTPException(413, "the picture has too many pixels") from error
    except UnidentifiedImageError as error:
        raise HTTPException(400, f"the body must be a picture: {', '.join(FORMATS)}") from error
    except Exception as error:
        raise HTTPException(400, f"cannot read the picture: {error}") from error


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8000, help="on 127.0.0.1; 0 takes a free one")
    parser.add_argument("--device", help="part of its name (default: the best GPU, else a CPU)")
    for limit in fields(Limits):
        flag = "--" + limit.name.replace("_", "-")
        parser.add_argument(
            flag, type=type(limit.default), default=limit.default, help="default: %(default)s"
        )
    options = vars(parser.parse_args())
    port, device = options.pop("port"), options.pop("device")
    uvicorn.run(Service(Limits(**options), device).app, host="127.0.0.1", port=port, lifespan="on")


if __name__ == "__main__":
    main()
