"""An item has the data that it had when it was yielded, and no write to it is lost in silence."""

import array
import collections
import ctypes
import dataclasses
import datetime
import enum
import functools
import io
import logging
import mmap
import os
import queue
import random
import struct
import threading
import types
import zipfile
from xml.etree import ElementTree

import anyio
import anyio.lowlevel
import numpy as np
import pytest

from aclasync import Executor, InvalidArgumentError, InvalidObjectStateError

from ...helpers import knobs
from ...helpers.contexts import one_context
from ...helpers.data import MIB, ints, noise, values
from ...helpers.streams import collect
from ...helpers.waiting import settled, until

_, root, scope = one_context("device", "staged")
COUNT = 10
Pair = collections.namedtuple("Pair", ["number", "data"])


@pytest.fixture(scope="module", params=["trio", "asyncio"])
def anyio_backend(request):
    return request.param


@dataclasses.dataclass
class Record:
    data: object


class Reader:
    """Like many an object with a file, it leaves that out of its pickles and copies."""

    def __init__(self, data):
        self.file, self.data = "open", data

    def __getstate__(self):
        return {"data": self.data}


class Plain:
    def __init__(self, data):
        self.data = data

    def get(self):
        return self.data


class Callable(Plain):
    def __call__(self):
        return self.data


class Slotted:
    __slots__ = ("data",)


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Owner(Plain):
    def __del__(self):
        self.data.clear()


class Shallow(Plain):
    """An array whose copy shares its data, as that of a pydantic model does."""

    def __array__(self, dtype=None, copy=None):
        return self.data

    def copy(self):
        return Shallow(self.data)


class Point(tuple):
    def __new__(cls, *coordinates):
        return super().__new__(cls, coordinates)


def a_point():
    return setting(Point(1, 2))


class Attributes(dict):
    def __init__(self, data):
        super().__init__(data=data, itself=self)
        self.__dict__ = self


def labelled(base, *args):
    """Return a function that makes an object of a subclass, with an attribute of its own."""
    kind = type("Labelled", (base,), {})

    def make(data):
        made = kind(*args)
        made.data_ = data
        return made

    return make


def first_of_label(item):
    return first(item.data_)


def filling(buffer, wrap=lambda buffer: buffer):
    """Return a function that fills ``buffer`` with a number, and returns it as an item."""

    def fill(number):
        np.asarray(buffer)[...] = number
        return wrap(buffer)

    return fill


def assigning(container, key, wrap=lambda container: container):
    def fill(number):
        container[key] = number
        return wrap(container)

    return fill


def setting(holder, name="data"):
    return lambda number: setattr(holder, name, number) or holder


def nested(value, depth=6):
    for _ in range(depth):
        value = Plain(value)
    return value


def innermost(item):
    return innermost(item.data) if isinstance(item, Plain) else first(item)


def a_circle():
    parent = Plain(0)
    parent.children = [(Plain(parent),)]
    return setting(parent)


def a_circular_list():
    numbers = [0]
    numbers.append((numbers,))
    return assigning(numbers, 0)


def a_text():
    file = io.StringIO()
    return lambda number: (file.seek(0), file.write(str(number)), file)[-1]


def four():
    return np.zeros(4, np.uint8)


def locked_between_fills():
    buffer = four()

    def fill(number):
        buffer.flags.writeable = True
        buffer[:] = number
        buffer.flags.writeable = False
        return buffer

    return fill


def a_record():
    record = Record(0)
    return lambda number: setattr(record, "data", number) or record


def an_image():
    image = pytest.importorskip("PIL.Image").new("L", (4, 4))
    return lambda number: image.paste(number, (0, 0, 4, 4)) or image


def a_table():
    table = pytest.importorskip("pandas").DataFrame({"a": four()})
    return assigning(table, "a")


def a_row():
    rows = np.zeros(1, [("data", np.uint8)])
    return lambda number: rows["data"].fill(number) or rows[0]


def ragged(array):
    (rows := np.empty(2, object))[:] = [array, np.zeros(1)]
    return rows


def a_file():
    file = io.BytesIO()
    return lambda number: (file.seek(0), file.write(bytes([number])), file)[-1]


class Header(ctypes.Structure):
    _fields_ = (("data", ctypes.c_int),)


def a_structure():
    header = Header()
    return lambda number: setattr(header, "data", number) or header


def first(item):
    return int(np.asarray(item).ravel()[0])


def first_of_data(item):
    return first(item.data)


# How each kind of item is refilled, and how its number is found.
KINDS = {
    "array": (lambda: filling(four()), first),
    "locked array": (locked_between_fills, first),
    "masked array": (lambda: filling(np.ma.zeros(4, np.uint8)), first),
    "list": (lambda: assigning([0], 0), first),
    "deque": (lambda: filling(four(), lambda a: collections.deque([a], 3)), first),
    "dict": (lambda: assigning({}, "n"), lambda item: item["n"]),
    "dataclass": (a_record, first_of_data),
    "named tuple": (lambda: filling(four(), lambda a: Pair(a, a)), first_of_data),
    "namespace": (lambda: filling(four(), lambda a: types.SimpleNamespace(data=a)), first_of_data),
    "object": (lambda: filling(four(), Reader), lambda item: item.file and first(item.data)),
    "bytearray": (lambda: filling(bytearray(4)), first),
    "memoryview": (lambda: filling(bytearray(4), memoryview), first),
    "read-only view": (lambda: filling(four(), lambda a: a.data.toreadonly()), first),
    "mmap": (lambda: filling(mmap.mmap(-1, 4)), first),
    "array.array": (lambda: filling(array.array("B", bytes(4))), first),
    "ctypes": (lambda: filling((ctypes.c_uint8 * 4)()), first),
    "torch": (lambda: filling(four(), pytest.importorskip("torch").from_numpy), first),
    "Pillow": (an_image, first),
    "pandas": (a_table, first),
    "np.void": (a_row, lambda item: int(item["data"])),
    "ragged": (lambda: filling(four(), ragged), lambda item: first(item[0])),
    "BytesIO": (a_file, lambda item: item.getvalue()[0]),
    "structure": (a_structure, first_of_data),
    "object with a number": (lambda: setting(Plain(0)), first_of_data),
    "object with a list": (lambda: assigning([0], 0, Plain), first_of_data),
    "slots": (lambda: setting(Slotted()), first_of_data),
    "wrapper": (lambda: setting(Wrapper(Plain(0)), "number"), lambda item: item.number),
    "deep object": (lambda: filling(four(), nested), innermost),
    "circle": (a_circle, lambda item: item.children[0][0].data.data),
    "circular list": (a_circular_list, lambda item: item[1][0][0]),
    "callable": (lambda: setting(Callable(0)), lambda item: item()),
    "new callable": (lambda: filling(four(), Callable), lambda item: first(item())),
    "partial": (lambda: filling(four(), lambda a: functools.partial(first, a)), lambda f: f()),
    "method": (lambda: filling(four(), lambda a: Plain(a).get), lambda item: first(item())),
    "compiled method": (lambda: filling(four(), lambda a: a.max), lambda item: item()),
    "mapping proxy": (lambda: assigning({}, "n", types.MappingProxyType), lambda item: item["n"]),
    "proxy of an array": (
        lambda: filling(four(), lambda a: types.MappingProxyType({"n": a})),
        lambda item: first(item["n"]),
    ),
    "dict view": (lambda: assigning({}, "n", dict.values), sum),
    "frozenset": (
        lambda: filling(four(), lambda a: frozenset([Plain(a)])),
        lambda item: first_of_data(*item),
    ),
    "UserDict": (lambda: assigning(collections.UserDict(), "n"), lambda item: item["n"]),
    "UserList": (lambda: filling(four(), lambda a: collections.UserList([a])), first),
    "shallow copy": (lambda: filling(four(), Shallow), first),
    "dict of attributes": (lambda: filling(four(), Attributes), lambda d: first(d.itself.data)),
    "subclass of list": (lambda: filling(four(), labelled(list)), first_of_label),
    "subclass of tuple": (lambda: filling(four(), labelled(tuple, [1])), first_of_label),
    "subclass of array": (lambda: filling(four(), labelled(np.ndarray, 4)), first_of_label),
    "kept tuple": (a_point, lambda item: item.data if item == (1, 2) else None),
    "fields": (
        lambda: filling(four(), lambda a: a.view([("tile", "u1")], np.recarray)),
        lambda item: item.tile[0],
    ),
    "kept subclass": (lambda: setting(labelled(np.ndarray, 4)(0), "data_"), first_of_label),
    "StringIO": (a_text, lambda item: int(item.getvalue())),
    "compiled object": (lambda: setting(ElementTree.Element("a"), "text"), lambda item: item.text),
}


async def after_the_others(scope, item):
    for _ in range(3):
        await anyio.lowlevel.checkpoint()
    return item


async def outcomes(scope, fn, items, **options):
    async with scope.stream(fn, items, **options) as results:
        return await collect(results)


@pytest.mark.parametrize("kind", KINDS)
async def test_each_item_has_its_own_data(scope, kind):
    make, find = KINDS[kind]
    for in_thread in (False, True):
        items = await outcomes(
            scope, after_the_others, map(make(), range(COUNT)), in_thread=in_thread
        )
        assert [find(item) for item in items] == list(range(COUNT))


def test_each_job_of_a_map_has_its_own_data():
    with Executor("cpu") as executor:
        for kind in ("array", "list", "dataclass", "bytearray", "mmap", "np.void", "callable"):
            make, find = KINDS[kind]
            items = list(executor.map(after_the_others, map(make(), range(COUNT))))
            assert [find(item) for item in items] == list(range(COUNT))


async def test_the_pages_of_an_image_file_are_each_their_own(scope):
    image, sequence = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageSequence")
    pages, file = [image.new("L", (4, 4), n) for n in range(COUNT)], io.BytesIO()
    pages[0].save(file, "TIFF", save_all=True, append_images=pages[1:])
    items = await outcomes(scope, after_the_others, sequence.Iterator(image.open(file)))
    assert [first(item) for item in items] == list(range(COUNT))


async def test_an_image_that_is_not_yet_decoded_is_not_decoded_for_a_copy(scope):
    image, file = pytest.importorskip("PIL.Image"), io.BytesIO()
    image.new("L", (4, 4), 7).save(file, "PNG")
    [item] = await outcomes(scope, after_the_others, (image.open(each) for each in [file]))
    assert (item.format, first(item)) == ("PNG", 7)


async def test_the_copy_of_an_image_knows_its_file(scope, tmp_path):
    image, path = pytest.importorskip("PIL.Image"), tmp_path / "a.png"
    image.new("L", (4, 4), 7).save(path)
    with image.open(path) as opened:
        [item] = await outcomes(scope, after_the_others, iter([opened]))
    assert item is not opened
    assert (item.format, item.filename, first(item)) == ("PNG", str(path), 7)


async def test_the_input_may_resize_or_close_what_it_has_yielded(scope):
    def items():
        buffer = bytearray()
        for number in range(3):
            buffer.insert(0, number)
            yield buffer
        with mmap.mmap(-1, 4) as mapping:
            mapping[0] = 3
            yield mapping

    assert [first(item) for item in await outcomes(scope, after_the_others, items())] == [*range(4)]


READ_ONLY_MAPPINGS = {
    "mmap": lambda file: mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ),
    "view": lambda file: np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), "u1"),
    "memmap": lambda file: np.memmap(file, np.uint8, "r"),
    "slice": lambda file: np.memmap(file, np.uint8, "r")[1:],
}


@pytest.mark.parametrize("kind", READ_ONLY_MAPPINGS)
@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_read_only_mapping_may_be_refilled(scope, tmp_path, kind, in_thread):
    def items():
        with open(tmp_path / "ring", "w+b", buffering=0) as file:
            file.write(bytes(4))
            ring = READ_ONLY_MAPPINGS[kind](file)
            for number in range(COUNT):
                file.seek(0)
                file.write(bytes([number] * 4))
                yield ring

    found = await outcomes(scope, after_the_others, items(), in_thread=in_thread)
    assert [first(item) for item in found] == list(range(COUNT))


async def test_much_read_only_mapped_memory_is_not_copied(scope, tmp_path):
    np.memmap(tmp_path / "shard", np.uint8, "w+", shape=40 * MIB).flush()
    shards, buffer = [np.memmap(tmp_path / "shard", np.uint8, "r") for _ in range(2)], four()
    [item] = await outcomes(scope, after_the_others, iter([(*shards, buffer)]))
    assert item[0] is shards[0]
    assert item[1] is shards[1]
    assert not np.shares_memory(item[2], buffer)


async def test_what_cannot_change_is_not_copied(scope, tmp_path):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    with h5py.File(tmp_path / "a.h5", "w") as file, zipfile.ZipFile(io.BytesIO(), "w") as archive:
        given = [
            archive,
            *os.scandir(tmp_path),
            np.frombuffer(bytes(4), np.uint8),
            file.create_dataset("a", data=four()),
            zarr.zeros(4),
            tmp_path,
            object(),
            first,
            Plain,
            np.add,
            functools.cache(lambda: None),
            np.dtype("f4"),
            datetime.date(2000, 1, 1),
            threading.Lock(),
            threading.Event(),
            logging.getLogger("items"),
            enum.Enum("Filter", {"BOX": four()}).BOX,
        ]
        items = await outcomes(scope, after_the_others, iter(given))
        assert [id(item) for item in items] == [id(each) for each in given]
    assert given[-1].value.flags.writeable


@pytest.mark.parametrize("how", ["list", "array", "new", "zip of new", "zips of new", "copy=False"])
@pytest.mark.parametrize("is_mapped", [False, True])
async def test_an_item_that_needs_no_copy_may_be_written(scope, tmp_path, how, is_mapped):
    async def write(scope, item):
        while isinstance(item, tuple):
            item = next(each for each in item if not isinstance(each, int))
        item[:] = 1
        return True

    shape = (COUNT, 4)
    stack = np.memmap(tmp_path / "a", "u1", "w+", shape=shape) if is_mapped else np.zeros(shape)
    items = {
        "list": list(stack),
        "array": stack,
        "new": (four() for _ in stack),
        "zip of new": zip((four() for _ in stack), range(COUNT), strict=True),
        "zips of new": enumerate(zip((four() for _ in stack), range(COUNT), strict=True)),
        "copy=False": iter(stack),
    }[how]
    assert await outcomes(scope, write, items, copy=how != "copy=False") == [True] * COUNT
    assert stack.all() == ("new" not in how)


WRITES = {
    "array": lambda item: item.fill(9),
    "list": lambda item: item.append(9),
    "dict": lambda item: item.update(n=9),
    "dataclass": lambda item: setattr(item, "data", 9),
    "bytearray": lambda item: item.__setitem__(0, 9),
    "memoryview": lambda item: item.__setitem__(0, 9),
    "mmap": lambda item: item.write(b"9"),
    "torch": lambda item: item.add_(9),
    "Pillow": lambda item: item.putpixel((0, 0), 9),
    "np.void": lambda item: item.__setitem__("data", 9),
    "object": lambda item: item.data.fill(9),
    "ragged": lambda item: item[0].fill(9),
    "BytesIO": lambda item: item.write(b"9"),
    "object with a number": lambda item: setattr(item, "data", 9),
    "object with a list": lambda item: item.data.append(9),
    "callable": lambda item: setattr(item, "other", 9),
    "StringIO": lambda item: item.write("9"),
    "kept subclass": lambda item: setattr(item, "data_", 9),
}


@pytest.mark.parametrize("kind", WRITES)
async def test_a_write_to_a_copy_raises_and_names_the_way_out(scope, kind):
    async def write(scope, item):
        WRITES[kind](item)

    async with scope.stream(write, map(KINDS[kind][0](), [1])) as results:
        with pytest.raises(InvalidArgumentError, match="copy=False"):
            await anext(results)


async def test_items_never_draw_the_same_numbers_from_copies_of_a_generator(scope):
    async def draw(scope, item):
        return item.random()

    shared = [random.Random(0), np.random.default_rng(0)]
    assert await outcomes(scope, draw, iter(shared)) == [InvalidArgumentError] * 2


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Owner([1]), "Owner.*__del__"),
        (lambda: struct.Struct("i").iter_unpack(bytes(4)), "unpack_iterator.*pickle"),
        (lambda: nested(0, 2000), "too deep"),
    ],
)
async def test_an_item_that_cannot_be_copied_raises_in_its_place(scope, make, reason, in_thread):
    given = [make(), 1]
    async with scope.stream(after_the_others, iter(given), in_thread=in_thread) as results:
        with pytest.raises(InvalidArgumentError, match=f"{reason}.*copy=False"):
            await anext(results)
        assert await anext(results) == 1
    assert await outcomes(scope, after_the_others, iter(given), copy=False) == given


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("kind", [Plain, Callable, Owner])
async def test_a_new_object_is_never_copied(scope, kind, in_thread):
    def make(number):
        made = kind([four()])
        made.id, made.shared = id(made), shared if number % 2 else None
        return made

    async def write(scope, item):
        item.data[0].fill(1)
        item.data.append(1)
        item.note = 1
        return item.id == id(item) and item.shared is not shared

    shared = [0]
    assert await outcomes(scope, write, map(make, range(4)), in_thread=in_thread) == [True] * 4


async def test_a_model_that_items_carry_gives_what_the_original_would(scope):
    async def apply(scope, item):
        return item[1](torch.ones(2)).tolist()

    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    expected = await apply(scope, (0, model))
    assert await outcomes(scope, apply, enumerate([model] * 2)) == [expected] * 2


async def test_other_errors_of_an_item_with_copies_stay_as_they_are(scope):
    async def fail(scope, item):
        int("x")

    assert await outcomes(scope, fail, iter([four()])) == [ValueError]


async def move(scope, pair):
    await (await scope.upload(pair[0])).read(out=pair[1])


async def move_in_parts(scope, pair):
    tensor, out = await scope.upload(pair[0]), pair[1]
    await tensor[:1].read(out=out[:1])
    await tensor.region[2:, 1:].read(out=out[2:, 1:])


@pytest.mark.parametrize("fn", [move, move_in_parts])
@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize(("width", "step"), [(5, 1), (5, -2), (MIB // 3, 1), (MIB // 3, 2)])
async def test_a_read_into_a_copy_reaches_the_callers_array(scope, fn, is_recorded, width, step):
    frames, whole = noise((3, 4, width), np.uint8), np.full((3, 4, abs(step) * width), 200, "u1")
    outs, expected = whole[..., ::step], whole.copy()
    expected[..., ::step] = frames
    if fn is move_in_parts:
        expected[:, 1] = expected[..., ::step][:, 2:, 0] = 200
    if is_recorded:
        fn = await scope.record(fn, (frames[0], outs[0]))
    assert await outcomes(scope, fn, zip(frames, outs, strict=True)) == [None] * 3
    assert np.array_equal(whole, expected)


@pytest.mark.parametrize("way", ["plain", "recorded", "recorded with reserve"])
@pytest.mark.parametrize("kind", ["bytearray", "memoryview", "mmap", "torch", "ctypes"])
async def test_so_does_a_read_into_a_copy_of_another_kind(scope, kind, way):
    frames, outs = noise((3, 4), np.uint8), [KINDS[kind][0]()(0) for _ in range(3)]
    fn = move if way == "plain" else await scope.record(move, (four(), four()))
    items = zip(frames, outs, strict=True)
    assert await outcomes(scope, fn, items, reserve=64 * ("reserve" in way)) == [None] * 3
    assert np.array_equal([np.asarray(out) for out in outs], frames)


async def test_so_does_a_read_by_a_task_that_outlives_the_function(scope):
    async def later(scope, pair):
        scope.start_soon(move, scope, pair)

    frames, outs = noise((3, 4)), np.zeros((3, 4), np.float32)
    assert await outcomes(scope, later, zip(frames, outs, strict=True)) == [None] * 3
    assert np.array_equal(outs, frames)


async def test_a_read_of_nothing_into_a_copy_is_no_write(scope):
    frames, outs = [four()[:0]], [four()[:0]]
    assert await outcomes(scope, move, zip(frames, outs, strict=True)) == [None]


@pytest.mark.parametrize("width", [4, 2 * MIB])
def test_a_read_into_a_copy_reaches_the_array_that_a_map_was_given(width):
    frames, outs = noise((4, width), np.uint8), np.zeros((4, width), np.uint8)
    with Executor("cpu") as executor:
        list(executor.map(lambda scope, *pair: move(scope, pair), iter(frames), iter(outs)))
    assert np.array_equal(outs, frames)


async def test_a_read_into_a_buffer_that_the_input_is_refilling_is_an_error(scope, monkeypatch):
    knobs.set_write_through_patience(monkeypatch, 0.01)
    buffer, was_refilled, has_read = four(), anyio.Event(), anyio.Event()

    async def items():
        yield buffer
        buffer[:] = 1
        was_refilled.set()
        await has_read.wait()
        yield buffer

    async def overwrite(scope, item):
        await was_refilled.wait()
        await move(scope, (item, item))
        has_read.set()

    assert await outcomes(scope, overwrite, items()) == [None, InvalidObjectStateError]


async def test_a_read_into_a_copy_waits_for_the_streams_own_copying(scope, monkeypatch):
    """Only the input can outlast its patience. Here the next item's copy does."""

    class Slow(np.ndarray):
        def copy(self):
            is_copying.set()
            may_end.wait()
            return np.zeros(1)

    async def fill_row(scope, item):
        if not item[0]:
            await until(is_copying.is_set)
        await move(scope, (four() + 1, item[1][item[0]]))

    knobs.set_write_through_patience(monkeypatch, 0)
    out, slow = np.zeros((2, 4), np.uint8), Slow(1)
    is_copying, may_end = threading.Event(), threading.Event()
    async with scope.stream(fill_row, iter([(0, out), (1, out, slow)])) as results:
        try:
            await until(is_copying.is_set)
            for _ in range(20):  # A write that did not wait would be made in these.
                await settled()
        finally:
            may_end.set()
        assert await collect(results) == [None, None]
    assert out.all()


@pytest.mark.parametrize("is_recorded", [False, True])
async def test_a_copy_that_is_a_result_is_the_consumers_to_change(scope, is_recorded):
    fn = await scope.record(after_the_others, four()) if is_recorded else after_the_others
    [item] = await outcomes(scope, fn, iter([buffer := four()]))
    item[:] = 1
    assert not buffer.any()


async def test_an_item_may_hold_an_object_with_compiled_methods(scope):
    async def turn(scope, item):
        return item[1].apply([1, 0, 0]).round().tolist()

    rotation = pytest.importorskip("scipy.spatial.transform").Rotation.from_euler("z", np.pi / 2)
    assert await outcomes(scope, turn, enumerate([rotation])) == [[0, 1, 0]]


async def test_a_queue_that_items_carry_is_the_callers_own(scope):
    async def put(scope, item):
        item[1].put(four())

    results = queue.Queue()
    await outcomes(scope, put, enumerate([results] * COUNT), depth=2)
    assert results.qsize() == COUNT


async def test_a_librarys_array_may_fill_its_caches(scope):
    async def largest(scope, item):
        return item.max()

    sparse = pytest.importorskip("scipy.sparse")
    assert await outcomes(scope, largest, iter([sparse.csr_array([[1, 2]])])) == [2]


async def test_reading_a_cached_property_is_no_write(scope):
    class Calibration(Reader):
        @functools.cached_property
        def total(self):
            return self.data.sum()

    async def total(scope, item):
        return item.total

    assert await outcomes(scope, total, map(filling(four(), Calibration), [1, 2])) == [4, 8]


async def test_a_large_array_that_comes_again_unchanged_has_one_copy(scope, monkeypatch):
    knobs.set_shared_copy_size(monkeypatch, 2 * MIB)
    table = np.zeros(2 * MIB, np.uint8)

    def items():
        for last in (0, 0, 0, 1, 1):
            table[-1] = last
            yield table

    copies = await outcomes(scope, after_the_others, items())
    assert [copy[-1] for copy in copies] == [0, 0, 0, 1, 1]
    assert len({copy.ctypes.data for copy in copies}) == 2
    assert not any(copy.flags.writeable for copy in copies)


@pytest.mark.parametrize(("how", "depth"), [("itself", 1), ("readonly", 8), ("copy=False", 8)])
async def test_the_input_waits_for_an_item_that_has_its_tensor(scope, how, depth):
    tensor, begun = await ints(scope, 1), []

    async def work(scope, item):
        begun.append(item)
        await anyio.sleep_forever()

    items = ((n, tensor.readonly() if how == "readonly" else tensor) for n in range(COUNT))
    async with scope.stream(work, items, copy=how != "copy=False"):
        await settled()
        assert len(begun) == depth


async def test_a_result_that_is_the_inputs_tensor_stays_until_the_next_is_asked_for(scope):
    tensor = await ints(scope, 0)
    items = (scope.fill(tensor, number) and tensor for number in range(4))
    async with scope.stream(after_the_others, items) as results:
        assert [await values(result) async for result in results] == [[0], [1], [2], [3]]


async def test_a_write_to_a_large_copy_that_cannot_be_locked_raises(scope):
    async def write(scope, item):
        item[-1] = 1

    assert await outcomes(scope, write, iter([bytearray(2 * MIB)])) == [InvalidArgumentError]


async def test_an_item_with_a_copy_may_read_into_other_arrays(scope):
    frames, out = [four() + 1], np.zeros(8, np.uint8)
    await outcomes(scope, lambda scope, item: move(scope, (item, out[::2])), iter(frames))
    assert out.tolist() == [1, 0] * 4


async def test_an_object_that_is_its_own_copy_is_left_alone(scope):
    class Constant(Record):
        def __copy__(self):
            return self

    constant = Constant(data := four())
    assert await outcomes(scope, after_the_others, iter([constant])) == [constant]
    assert constant.data is data


async def test_a_write_to_the_copy_of_a_data_frame_is_refused(scope):
    table = pytest.importorskip("pandas").DataFrame({"a": [1, 2]})

    async def change(scope, item):
        item.loc[0, "a"] = 5

    assert await outcomes(scope, change, iter([table])) == [InvalidArgumentError]
