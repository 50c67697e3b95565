"""Images and samplers."""

from __future__ import annotations

from functools import partial

from numpy.typing import DTypeLike

from .._backend.opencl.public import ClImage, ClSampler
from .._backend.protocol import Driver, Handle, ImageSlot, ImageSpec, Window
from .._core.command import READ, Action, Step
from .._core.errors import InvalidArgumentError, UnsupportedConfigError
from .._core.layout import Layout
from .._core.lifetime import Lifetime, ScopeState
from .._core.states import DONE
from .._core.types import as_int, as_ints
from .._core.values import as_dtype
from .._engine.steps import Grant
from .._memory.pool import NO_MEMORY
from .._memory.storage import Storage
from .._runtime.runtime import Runtime
from .array import Array, place_on, view_of
from .caller import caller
from .interception import refuse_if_recorded
from .resource import Resource
from .tensor import Tensor
from .view import View

ADDRESSING = ("none", "clamp", "clamp_to_edge", "repeat", "mirrored_repeat")
FILTERS = ("nearest", "linear")
# By the number of axes, and whether the first one counts layers.
_KINDS = {
    (1, False): "image1d_t",
    (2, False): "image2d_t",
    (3, False): "image3d_t",
    (2, True): "image1d_array_t",
    (3, True): "image2d_array_t",
}


class Image(Array):
    """An OpenCL image. As an array it has a last axis for its channels, if it has several."""

    __slots__ = ("_spec",)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        assert view.image is not None
        self._spec = view.image.spec

    @property
    def kind(self) -> str:
        """Its type in OpenCL C, such as ``"image2d_t"``."""
        return self._spec.kind

    @property
    def channels(self) -> int:
        """How many values each pixel has."""
        return self._spec.channels

    @property
    def normalized(self) -> bool:
        """Whether kernels see its integers as floats from 0, or -1, to 1."""
        return self._spec.normalized

    @property
    def row_pitch(self) -> int:
        """The bytes from one row to the next, as it is read and written."""
        spec = self._spec
        return spec.row_pitch or spec.shape[-1] * spec.channels * spec.dtype.itemsize

    @property
    def cl_mem(self) -> ClImage:
        """The ``pyopencl.Image``. aclasync does not order what you do with it."""
        refuse_if_recorded(self._runtime, "takes a cl_mem, whose uses cannot be replayed")
        view = self._view
        view.use(self._runtime, READ)
        view.storage.export()
        assert view.image is not None
        assert view.image.memory is not None
        return self._runtime.need_driver("cl_mem").interop.cl_image(view.image.memory)

    def _details(self) -> tuple[str, ...]:
        return (self.kind, *super()._details())


class _ImageOverTensor(Lifetime):
    def __init__(self, owner: ScopeState, name: object, storage: Storage, slot: ImageSlot) -> None:
        super().__init__(owner, "image", name, caller())
        self.need((storage,))
        self._storage = storage
        self._slot = slot
        storage.add_image(slot, self)

    @property
    def is_noticed(self) -> bool:
        return super().is_noticed or self._storage.is_exported

    def dispose(self) -> None:
        self._storage.remove_image(self._slot)


class _Visit(Action):
    """Brings a tensor to the device and keeps it there, until it is withdrawn."""

    def begin(self) -> Step:
        return Grant()


class _SamplerLifetime(Lifetime):
    def __init__(self, runtime: Runtime, owner: ScopeState, handle: Handle) -> None:
        super().__init__(owner, "sampler", None, caller())
        self._handle = handle
        self._releaser = runtime.releaser

    def dispose(self) -> None:
        self._releaser.discard(self._handle)


class Sampler(Resource):
    """How kernels read images: coordinates, edges and interpolation."""

    __slots__ = ("_handle", "_modes")

    def __init__(
        self, runtime: Runtime, life: Lifetime, handle: Handle, modes: tuple[bool, str, str]
    ) -> None:
        super().__init__(runtime, life)
        self._handle = handle
        self._modes = modes

    @property
    def normalized(self) -> bool:
        """Whether coordinates run from 0 to 1, rather than in pixels."""
        return self._modes[0]

    @property
    def addressing(self) -> str:
        """What is read beyond the edge."""
        return self._modes[1]

    @property
    def filter(self) -> str:
        """How it reads between pixels."""
        return self._modes[2]

    @property
    def cl_sampler(self) -> ClSampler:
        """The ``pyopencl.Sampler``."""
        self._runtime.check_open(self._life)
        return self._runtime.need_driver("cl_sampler").interop.cl_sampler(self._handle)

    def _details(self) -> tuple[str, ...]:
        return (f"normalized={self.normalized}", self.addressing, self.filter)


def handle_of(sampler: Sampler) -> Handle:
    return sampler._handle


def with_lifetime(runtime: Runtime, sampler: Sampler, life: Lifetime) -> Sampler:
    """Return the same sampler, as one that is open for as long as ``life``."""
    return Sampler(runtime, life, sampler._handle, sampler._modes)


async def make_sampler(
    runtime: Runtime, owner: ScopeState, normalized: bool, addressing: str, filter: str
) -> Sampler:
    driver = _image_driver(runtime, "sampler")
    for what, value, choices in (
        ("addressing", addressing, ADDRESSING),
        ("filter", filter, FILTERS),
    ):
        if not isinstance(value, str) or value not in choices:
            raise InvalidArgumentError(f"{what} must be one of {choices}, not {value!r}")
    if addressing.endswith("repeat") and not normalized:
        raise InvalidArgumentError(f"addressing={addressing!r} needs normalized coordinates")
    modes = (bool(normalized), addressing, filter)
    handle = await runtime.create(owner, "create a sampler", partial(driver.create_sampler, *modes))
    return Sampler(runtime, _SamplerLifetime(runtime, owner, handle), handle, modes)


def describe_image(
    runtime: Runtime,
    shape: object,
    dtype: DTypeLike,
    channels: object,
    layered: bool,
    normalized: bool,
) -> ImageSpec:
    _image_driver(runtime, "image")
    lengths = as_ints(shape, "shape", minimum=1)
    if (kind := _KINDS.get((len(lengths), bool(layered)))) is None:
        axes = "2 or 3 axes with layered=True" if layered else "1 to 3 axes"
        raise InvalidArgumentError(
            f"an image's shape has {axes}, and channels= gives its channels; not {lengths}"
        )
    return ImageSpec(
        kind, lengths, as_dtype(dtype), as_int(channels, "channels", minimum=1), bool(normalized)
    )


async def make_image(runtime: Runtime, owner: ScopeState, spec: ImageSpec, name: object) -> Image:
    driver = _check_supported(runtime, spec)
    layout = _layout_of(spec)
    runtime.check_size(layout.nbytes, "an image")
    allocator = runtime.allocator
    block = await runtime.allocate(owner, layout.nbytes, "an image", key=spec)
    if block.memory is NO_MEMORY:
        try:
            create = partial(driver.create_image, spec, None)
            with allocator.unowned(block):
                block.memory = await runtime.create(owner, "create an image", create)
        except BaseException:
            allocator.give(block)
            raise
    storage = Storage(allocator, owner, "image", name, caller(), layout)
    storage.fill_with(block)
    storage.add_image(slot := ImageSlot(spec, None, block.memory), storage)
    image = Image(View(runtime, (storage,), storage, layout, image=slot))
    allocator.reclaimer.watch(image, storage)
    return image


async def make_image_over(
    runtime: Runtime,
    owner: ScopeState,
    spec: ImageSpec,
    tensor: object,
    row_pitch: object,
    name: object,
) -> Image:
    """Make an image of a tensor's memory. All but kernels reach it through the tensor's buffer."""
    if not isinstance(tensor, Tensor):
        raise InvalidArgumentError(f"tensor must be a Tensor, not {type(tensor).__name__}")
    view = view_of(tensor)
    storage, (_, start, end, _) = view.storage, view.use(runtime, READ)
    if storage.owner not in owner.lineage():
        raise InvalidArgumentError(
            f"the image would outlive the scope of {storage.label}: make it in that scope"
        )
    if tensor.dtype != spec.dtype:
        raise InvalidArgumentError(f"the image holds {spec.dtype}, but the tensor {tensor.dtype}")
    spec = _check_backing(runtime, spec, start, storage.skew, row_pitch)
    driver = _check_supported(runtime, spec)
    layout = _layout_of(spec, start)
    if (needed := spec.row_pitch * spec.shape[0] or layout.nbytes) > end - start:
        raise InvalidArgumentError(
            f"the image needs {needed} bytes, but {storage.label} has {end - start}"
        )
    visit = place_on(view, _Visit(f"image of {storage.label}", [(storage, 0, 0, READ)], [storage]))
    storage.keep_for(visit)
    try:
        await runtime.waiter.wait_until_running(visit)
        create = partial(driver.create_image, spec, Window(storage.memory, start, needed))
        handle = await runtime.create(owner, "create an image", create)
        slot = ImageSlot(spec, (start, needed), handle)
        life = _ImageOverTensor(owner, name, storage, slot)
    finally:
        storage.let_go(visit)
        if visit.state < DONE:
            runtime.dispatcher.withdraw(visit)
    image = Image(View(runtime, (life, storage), storage, layout, view.readonly, slot))
    runtime.allocator.reclaimer.watch(image, life)
    return image


def _check_backing(
    runtime: Runtime, spec: ImageSpec, start: int, skew: int, row_pitch: object
) -> ImageSpec:
    pixel = spec.channels * spec.dtype.itemsize
    alignment = runtime.alignment
    if spec.kind == "image1d_t" and row_pitch is None:
        spec = spec._replace(kind="image1d_buffer_t")
    elif spec.kind == "image2d_t":
        row = spec.shape[1] * pixel
        pitch = row if row_pitch is None else as_int(row_pitch, "row_pitch", minimum=row)
        spec = spec._replace(row_pitch=pitch)
        for device in runtime.devices:
            if device.image_alignment is None:
                raise UnsupportedConfigError(
                    f"{device.name} makes only 1D images of a tensor; for a 2D one, make an image "
                    "of its own and use copyto()"
                )
            row_step, start_step = (pixel * n for n in device.image_alignment)
            alignment = max(alignment, start_step)
            if pitch % row_step:
                raise UnsupportedConfigError(
                    f"{device.name} needs a row_pitch that is a multiple of {row_step}, not {pitch}"
                )
    else:
        raise InvalidArgumentError("a tensor can back a 1D image, or a 2D one with a row_pitch")
    if start % alignment or skew % pixel:
        raise UnsupportedConfigError(
            f"a tensor under an image must start at a multiple of {alignment} bytes"
        )
    return spec


def _image_driver(runtime: Runtime, what: str) -> Driver:
    driver = runtime.need_driver(what)
    for device in runtime.devices:
        if not device.image_limits:
            raise UnsupportedConfigError(f"{device.name} has no images or samplers")
    return driver


def _check_supported(runtime: Runtime, spec: ImageSpec) -> Driver:
    driver = runtime.need_driver("image")
    for device in runtime.devices:
        largest = device.image_limits[spec.kind]
        if any(map(int.__gt__, spec.shape, largest)):
            raise UnsupportedConfigError(
                f"shape {spec.shape} is too large: {device.name} supports {spec.kind} "
                f"of up to {largest}"
            )
    formats = driver.image_formats(spec.kind)
    if (spec.dtype, spec.channels, spec.normalized) not in formats:
        offers: dict[str, list[int]] = {}
        for dtype, channels, normalized in sorted(formats, key=str):
            offers.setdefault("normalized " * normalized + dtype.name, []).append(channels)
        raise UnsupportedConfigError(
            f"no {spec.kind} has {spec.channels} channels of {'normalized ' * spec.normalized}"
            f"{spec.dtype}: {runtime.devices[0].name} supports these dtypes and channels: {offers}"
        )
    return driver


def _layout_of(spec: ImageSpec, offset: int = 0) -> Layout:
    shape = spec.shape if spec.channels == 1 else (*spec.shape, spec.channels)
    layout = Layout(shape, spec.dtype, offset)
    if spec.row_pitch:
        return Layout(shape, spec.dtype, offset, (spec.row_pitch, *layout.strides[1:]))
    return layout
