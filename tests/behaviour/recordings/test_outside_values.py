"""A call is refused once something that the function reads by name has changed, and only then."""

import contextvars
import gc
import sys
import textwrap
import types

import numpy as np
import pytest

from aclasync import InvalidArgumentError

from ...helpers.arrays import Table, Torchlike
from ...helpers.checks import refused
from ...helpers.data import MIB, ints
from ...helpers.streams import collect

# NumPy discourages setting a shape or a dtype in place, but programs still can.
pytestmark = pytest.mark.filterwarnings("ignore:Setting the (shape|dtype) on:DeprecationWarning")

# Each case runs in a module of its own that has these, as a script or a notebook would.
PRELUDE = """
import collections, contextvars, dataclasses, functools, sys, types, typing, unittest.mock
import numpy as np

@dataclasses.dataclass(slots=True)
class Settings:
    gain: float = 1.0
    other: float = 0.0

class Base:
    offset = 0.0
    def shift(self):
        return self.offset

class Stage(Base):
    def __init__(self):
        self.gain, self.other, self.settings = 1.0, 0.0, Settings()
    @property
    def doubled(self):
        return 2 * self.gain
    @functools.cached_property
    def unused(self):
        raise SystemExit
    def __call__(self):
        return self.gain
    def apply(self, x):
        return x * self.gain
    def shift(self):
        return super().shift() + 1
    def __array__(self):
        return np.zeros(1)
    def model_dump(self):
        return {}
    def __mul__(self, x):
        return x * self.gain

class Later(Stage):
    @property
    def doubled(self):
        return super().doubled

class Endless:
    def __getattr__(self, name):
        return Endless()
    def get(self):
        return self.default.get() if debug else gain

def imported():
    from recorded_settings import gain
    return gain

def matched(given):
    match given:
        case Settings(other=0.0, gain=found) | Settings(found):
            return found

def all_of(given):
    return list(dataclasses.asdict(given).values())

class Made:
    def __init__(self):
        self.value = gain

class Derived(Made):
    def __init__(self):
        super().__init__()

class Section:
    def __init__(self, data):
        self.data = data
    def __getattr__(self, key):
        if key not in self.data:
            raise AttributeError(key)
        return Section(value) if isinstance(value := self.data[key], dict) else value

class Bin(typing.NamedTuple):
    size: int
    def scaled(self):
        return self.size * gain

class Doubler:
    def __imul__(self, factor):
        return factor * gain

def doubled_in_place(value):
    value *= 2
    return value

class Workspace:
    async def __aenter__(self):
        return gain
    async def __aexit__(self, *error):
        pass

class Camera:
    gain, frames = 1.0, 0
    async def __aexit__(self, *error):
        print(self.frames)

def gain_if_any(given):
    return given.gain if hasattr(given, "spare") else 0.0

async def entered():
    async with Workspace() as value:
        return value

@functools.singledispatch
def dispatched(value):
    return 0.0

dispatched.register(int, lambda value: gain)

def helper():
    return gain

def gain_of(settings):
    return settings.gain

def are_equal(one, another):
    return one == another

def noting(value):
    options["last"] = 0.0
    return value

def cached(key):
    if key not in cache:
        cache[key] = 1.0
    return cache[key] + cache.get(key) + cache.setdefault("spare", float("1"))

def cached_or_not(key, another):
    cache[key] = 1.0
    return cache[another] if another in cache else cache[key]

@dataclasses.dataclass(order=True)
class Level:
    value: float

def with_default(table=np.ones(2)):
    return table.sum()

def closure():
    level = 1.0
    def raise_level():
        nonlocal level
        level += 1
    return (lambda: [level for _ in range(2)]), raise_level

gain, other, name, debug = 1.0, 0.0, "gain", False
settings, stage, stages = Settings(), Stage(), [Stage(), Stage()]
options = {"gain": 1.0, "other": 0.0, "inner": {"gain": 1.0}}
weights, rows, recent = [1.0, 2.0], [[1.0], [2.0]], collections.deque([1.0])
chain, counts = collections.ChainMap({"gain": 1.0}), collections.defaultdict(float)
dark, cube, raw = np.zeros(4), np.zeros((2, 3, 4)), bytearray(4)
record, days = np.zeros((), "f4,f4")[()], np.zeros(2, "M8[D]")
large, torchlike = np.zeros((3, 1 << 17)), Torchlike(np.zeros(4))
frozen = np.zeros(1 << 18)
frozen.flags.writeable = False
config = types.ModuleType("config")
config.gain = config.other = 1.0
sys.modules["recorded_settings"] = config
later, endless, nested = Later(), Endless(), Settings(Settings())
masked, objects = np.ma.array([1.0, 3.0]), np.array([1.0, 2.0], object)
levels, raise_level = closure()
variable, unset = contextvars.ContextVar("", default=settings), contextvars.ContextVar("")
usual, space, level, cache = Settings(), types.SimpleNamespace(gain=1.0), Level(1.0), {}
section, bins, listed = Section(options), [Bin(1)], Settings([Settings()])
by_stage, gains, template = {stage: 1.0}, counts.values(), "{given.gain}"
tagged = np.zeros(2).view(type("Tagged", (np.ndarray,), {}))
tagged.gain, mock, camera = 1.0, unittest.mock.Mock(gain=1.0), Camera()
scaled = functools.partial(np.multiply, dark)
hidden = iter(lambda dark=dark: dark[1:].data, None)
"""

# What is uploaded, what then changes it, and the name that the error must give.
CHANGES = [
    ("gain", "gain = 3.0", "`gain`.* was 1.0, and is now 3.0"),
    ("gain", "gain = 1", "`gain`.* was 1.0, and is now 1"),
    ("gain", "del gain", "`gain`.* is gone"),
    ("gain if other else -gain", "other = 1", "`other`"),
    ("[gain for _ in range(2)]", "gain = 3.0", "`gain`"),
    ("levels()", "raise_level()", "`level`"),
    ("helper()", "gain = 3.0", "`gain`"),
    ("helper()", "def helper(): return 3.0", "`helper`.* another object"),
    ("Made().value", "gain = 3.0", "`gain`"),
    ("with_default()", "with_default.__defaults__[0][0] = 3", "`table`"),
    ("config.gain", "config.gain = 3.0", "`config.gain`"),
    ("gain_of(config)", "config.gain = 3.0", "`config.gain`"),
    ("settings.gain", "settings.gain = 3.0", "`settings.gain`"),
    ("settings.gain", "settings = Settings(3.0)", "`settings`"),
    ("gain_of(settings)", "settings.gain = 3.0", "`settings.gain`"),
    ("getattr(settings, name)", "settings.gain = 3.0", "`settings.gain`"),
    ("getattr(stage, 'extra', 1.0)", "stage.extra = 3.0", "`stage.extra`.* is now there"),
    ("dataclasses.astuple(settings)", "settings.other = 3.0", "`settings.other`"),
    ("vars(stage)['gain']", "stage.gain = 3.0", "`stage.gain`"),
    ("len(stage.model_dump())", "stage.other = 3.0", "`stage.other`"),
    ("stage.settings.gain", "stage.settings.gain = 3.0", "`stage.settings.gain`"),
    ("stage.doubled", "stage.gain = 3.0", "`self.gain`"),
    ("stage()", "stage.gain = 3.0", "`self.gain`"),
    ("stage * 2", "stage.gain = 3.0", "`self.gain`"),
    ("later.doubled", "later.gain = 3.0", "`self.gain`"),
    ("endless.get()", "gain = 3.0", "`gain`"),
    ("imported()", "config.gain = 3.0", "`recorded_settings.gain`"),
    ("matched(settings)", "settings.gain = 3.0", "`settings.gain`"),
    ("all_of(settings)", "settings.other = 3.0", "`settings.other`"),
    ("dataclasses.astuple(nested)[0]", "nested.gain.other = 3.0", "`nested.gain.other`"),
    ("masked.filled(0)", "masked[0] = np.ma.masked", "`masked`"),
    ("objects.sum()", "objects[0] = 3.0", "`objects`"),
    ("stage.shift()", "Base.offset = 3.0", "`self.offset`"),
    ("[each.apply(2) for each in stages]", "stages[1].gain = 3.0", r"\.gain`"),
    ("[each.apply(2) for each in stages]", "stages.pop()", "`stages`.* had 2 items"),
    ("options['gain']", "options['gain'] = 3.0", r"`options\['gain'\]`"),
    ("options.get('gain')", "options['gain'] = 3.0", r"`options\['gain'\]`"),
    ("options.get('extra', 1.0)", "options['extra'] = 3.0", "`options`"),
    (
        "dict(**options)['inner']['gain']",
        "options['inner']['gain'] = 3.0",
        r"\['inner'\]\['gain'\]",
    ),
    ("len(list(options)[0])", "options['gain'] = options.pop('gain')", "another order"),
    ("chain[name]", "chain['gain'] = 3.0", r"`chain\['gain'\]`"),
    ("weights[-1]", "weights.append(3.0)", r"`weights\[-1\]`"),
    ("weights[1]", "weights.pop()", r"`weights\[1\]`.* is gone"),
    ("len(weights)", "weights.extend(range(300))", r"`len\(weights\)`"),
    ("weights", "weights[0] = 3.0", r"`weights\[0\]`"),
    ("rows", "rows[1][0] = 3.0", r"`rows\[1\]\[0\]`"),
    ("sum(recent)", "recent.append(3.0)", "`recent`"),
    ("dark", "dark[3] = 1e-300", "`dark`.* other contents"),
    ("dark", "dark = np.ones(4)", "`dark`.* another object"),
    ("dark.astype('f4')", "dark += 1", "`dark`"),
    ("2 * dark[1:]", "dark[3] = 1", "`dark`"),
    ("dark[2]", "dark[2] = 1", r"`dark\[2\]`"),
    ("scaled(2)", "dark[2] = 1", "`scaled"),
    ("cube.T[::2]", "cube[1, 2, 2] = 1", "`cube`"),
    ("cube[1]", "cube[1, 0, 0] = 1", r"`cube\[1\]`"),
    ("record['f0']", "record['f0'] = 1", "`record`"),
    ("raw", "raw.append(1)", "`raw`"),
    ("torchlike", "torchlike.array[0] = 1", "`torchlike`"),
    ("large[1:2]", "large[1, -1] = 1", "`large`"),
    ("large.mean()", "large[2, -1] = 1", "`large`"),
    ("frozen.sum()", "frozen.flags.writeable = True", "`frozen.flags.writeable`"),
    ("next(hidden)", "dark[3] = 1", "the array that it uploads at <case>:3"),
    ("unset.get(1.0)", "unset.set(3.0)", r"`unset.get\(\)`.* is now there"),
    ("variable.get().gain", "variable.set(Settings(3.0))", r"`variable.get\(\)`"),
    ("variable.get().gain", "settings.gain = 3.0", r"`variable.get\(\).gain`"),
    ("settings == usual", "settings.other = 3.0", "`settings.other`"),
    ("settings != Settings()", "settings.other = 3.0", "`settings.other`"),
    ("are_equal(settings, usual)", "usual.other = 3.0", "`usual.other`"),
    ("settings in [usual]", "settings.other = 3.0", "`settings.other`"),
    ("nested == Settings(usual)", "nested.gain.other = 3.0", r"\.other`"),
    ("space == types.SimpleNamespace()", "del space.gain", "`space.gain`"),
    ("level < Level(2.0)", "level.value = 3.0", "`level.value`"),
    ("dark", "dark.shape = (2, 2)", r"`dark`.* had shape \(4,\).* now has shape \(2, 2\)"),
    ("dark", "dark.dtype = 'i8'", "`dark`.* float64.* int64"),
    ("dark.shape", "dark.shape = (2, 2)", "`dark`.* shape"),
    ("cube[0].size", "cube.shape = (4, 6)", r"`cube\[0\]`.* shape"),
    ("large[1:2]", "large.shape = (6, -1)", "`large`.* shape"),
    ("frozen[:2].size", "frozen.shape = (2, -1)", "`frozen`.* shape"),
    ("noting(options.get('extra', 1.0))", "options['extra'] = 3.0", "`options`"),
    ("noting('extra' in options)", "options['extra'] = 3.0", "`options`"),
    ("cached(1) + sum(cache.values())", "cache[2] = 3.0", "`cache`"),
    ("cached_or_not(1, 2)", "cache[2] = 3.0", "`cache`"),
    ("cached(1)", "cache[1] = 3.0", r"`cache\[1\]`"),
    ("section.inner.gain", "section.data = {'inner': {'gain': 3.0}}", "`section.inner.gain`"),
    ("gain_of(section)", "options['gain'] = 3.0", r"\['gain'\]`"),
    ("[getattr(each, 'on', 1) for each in stages]", "stages[1].on = 0", r"\.on`.* is now there"),
    ("Derived().value", "gain = 3.0", "`gain`"),
    ("await entered()", "gain = 3.0", "`gain`"),
    ("doubled_in_place(Doubler())", "gain = 3.0", "`gain`"),
    ("[each.scaled() for each in bins]", "gain = 3.0", "`gain`"),
    ("stage.shift()", "stage.shift = later.shift", "`stage.shift`.* is now there"),
    ("stage.shift()", "Stage.shift = Base.shift", "`stage.shift`.* another object"),
    ("helper()", "helper.__code__ = (lambda: 3.0).__code__", "`helper.__code__`"),
    ("dispatched(1)", "gain = 3.0", "`gain`"),
    ("[each.gain for each in by_stage]", "stage.gain = 3.0", r"a key of by_stage\.gain`"),
    ("sum(gains)", "counts['a'] = 3.0", "`gains`"),
    ("float(template.format(given=settings))", "settings.gain = 3.0", "`settings.gain`"),
    ("float('{0.gain}'.format(settings))", "settings.gain = 3.0", "`settings.gain`"),
    ("dataclasses.astuple(listed)[0]", "listed.gain[0].other = 3.0", r"\.other`"),
    ("tagged.gain", "tagged.gain = 3.0", "`tagged.gain`"),
]
HARMLESS = [
    ("gain", "gain = float('1')"),
    ("gain", "gain = 3.0; gain = 1.0"),
    ("weights", "weights[0] = float('1')"),
    ("settings.gain", "settings.other = 3.0"),
    ("gain_of(settings)", "settings.other = 3.0"),
    ("getattr(stage, 'gain')", "stage.other = 3.0"),
    ("stage.apply(2)", "stage.other = 3.0; stage.recording = None"),
    ("options['gain']", "options['other'] = options['extra'] = 3.0"),
    ("len(weights)", "weights[0] = 3.0"),
    ("dark.shape", "dark += 1"),
    ("cube[0].size", "cube += 1"),
    ("cube[0]", "cube[1] = 1"),
    ("large[1:2]", "large[0] = 1"),
    ("dark", "dark[:] = 0"),
    ("dark", "dark.shape = (2, 2); dark.shape = 4"),
    ("variable.get().gain", "settings.other = 3.0; variable.set(settings)"),
    ("gain_of(settings) == 1.0", "settings.other = 3.0"),
    ("gain_of(settings) + (dark.shape == cube.shape)", "settings.other = 3.0"),
    ("gain_of(settings) < gain", "settings.other = 3.0"),
    ("cached(1)", "cached(2)"),
    ("gain_if_any(mock)", "mock.other = 3.0"),
    ("gain_of(camera)", "camera.frames += 1"),
    ("section.inner.gain", "section.data = {'inner': {'gain': 1.0, 'other': 3.0}}"),
    ("[getattr(each, 'on', 1) for each in stages]", "stages[1].other = stages[0].extra = 0"),
    ("float(template.format(given=settings))", "settings.other = 3.0"),
    ("days.astype('i8')", "days[:] = 0"),
    ("stage.unused + counts['x'] + weights[7] if debug else len(counts)", "pass"),
]


def module_that_uploads(expression):
    names = {"__name__": "__main__", "Torchlike": Torchlike}
    exec(PRELUDE, names)
    source = f"""
    async def function(scope):
        return await (await scope.upload({expression})).read()
    """
    exec(compile(textwrap.dedent(source), "<case>", "exec"), names)
    return names


async def check_change(ctx, expression, change, message):
    names = module_that_uploads(expression)
    recording = await ctx.record(names["function"])
    assert np.array_equal(await recording(), await names["function"](ctx)), expression
    exec(change, names)
    if message is None:
        assert np.array_equal(await recording(), await names["function"](ctx)), expression
    else:
        with pytest.raises(InvalidArgumentError, match=f"has changed: .*{message}"):
            await recording()


@pytest.mark.parametrize("case", CHANGES, ids=lambda case: f"{case[0]}, {case[1]}")
async def test_a_change_is_named(cpu_ctx, case):
    await check_change(cpu_ctx, *case)


@pytest.mark.parametrize("case", HARMLESS, ids=", ".join)
async def test_what_the_function_does_not_read_may_change(cpu_ctx, case):
    await check_change(cpu_ctx, *case, None)


async def test_every_way_of_calling_checks_and_a_refusal_changes_nothing(any_ctx):
    source, target = await ints(any_ctx, 1), await ints(any_ctx, 0)
    original = source

    async def function(scope, number):
        scope.copyto(target, source)

    async def outer(scope):
        await recording(0)

    recording = await any_ctx.record(function, 0)
    nested, source = await any_ctx.record(outer), await ints(any_ctx, 2)
    line = f"`source`, which it reads at {__file__}:{function.__code__.co_firstlineno + 1},"
    for call in (lambda: recording(0), lambda: any_ctx.replay(recording, 0), nested):
        with refused(any_ctx, InvalidArgumentError, line):
            await call()
    for reserve in (0, 64):
        async with any_ctx.stream(recording, [0], reserve=reserve) as results:
            assert await collect(results) == [InvalidArgumentError]
    assert await target.read() == [0]
    source = original
    await nested()
    assert await target.read() == [1]


async def test_a_context_variable_is_checked_where_the_function_would_run(cpu_ctx):
    async def function(scope, number):
        return await (await scope.upload(gain.get())).read()

    gain = contextvars.ContextVar("gain", default=1.0)
    gain.set(2.0)
    recording = await cpu_ctx.record(function, 0)
    for value, outcome in [(2.0, 2.0), (3.0, InvalidArgumentError)]:
        gain.set(value)
        async with cpu_ctx.stream(recording, [0]) as results:
            assert await collect(results) == [outcome]


async def test_an_array_that_is_given_to_an_inner_recording_is_checked(cpu_ctx):
    inner, dark = await cpu_ctx.record(upload, np.zeros(MIB)), np.zeros(MIB)
    recording = await cpu_ctx.record(lambda scope: inner(dark))
    dark[-1] = 1
    with pytest.raises(InvalidArgumentError, match="`dark`"):
        await recording()


async def upload(scope, array):
    await scope.upload(array)


INSTALLED = """
import functools

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        calls.append(len(calls))
        return function(*args)
    return wrapper

calls = []
"""
PIPELINE = """
class Pipeline:
    gain = 1.0
    async def run(self, scope):
        await scope.upload(self.scaled())
    def scaled(self):
        return 2 * self.gain
"""


def install(monkeypatch, name, source):
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    module.__file__ = f"/lib/site-packages/{name}.py"
    exec(source, vars(module))
    return module


async def test_of_installed_code_only_that_which_can_make_commands_is_followed(
    cpu_ctx, monkeypatch
):
    tools = install(monkeypatch, "tools", INSTALLED)
    pipelines = [install(monkeypatch, "pipelines", PIPELINE).Pipeline()]

    @tools.logged
    def offset():
        return level

    async def function(scope):
        await scope.upload(offset())
        for pipeline in pipelines:
            await pipeline.run(scope)

    level = 1.0
    recording = await cpu_ctx.record(function)
    offset()
    await recording()
    level = 2.0
    with pytest.raises(InvalidArgumentError, match="`level`"):
        await recording()
    level, pipelines[0].gain = 1.0, 2.0
    with pytest.raises(InvalidArgumentError, match=r"`self\.gain`"):
        await recording()


async def test_what_no_call_could_check_is_refused(cpu_ctx, monkeypatch):
    installed = type("Table", (Table,), {"__module__": install(monkeypatch, "tables", "").__name__})
    table, huge = installed(np.zeros((2, 2))), np.empty(257 * MIB, np.uint8)
    hidden = iter([table, table])
    for contents in (lambda: table, lambda: table[0], lambda: table.loc, lambda: next(hidden)):
        with refused(cpu_ctx, InvalidArgumentError, r"a tables\.Table from outside"):
            await cpu_ctx.record(lambda scope, contents=contents: upload(scope, contents()))
    await (await cpu_ctx.record(lambda scope: upload(scope, [*table.shape, len(table)]))).aclose()
    with refused(cpu_ctx, InvalidArgumentError, "`huge`.*would compare over"):
        await cpu_ctx.record(lambda scope: upload(scope, 0 * huge[:2]))


async def test_an_object_that_keeps_a_recording_of_its_method_is_reclaimed(cpu_ctx):
    class Pipeline:
        async def step(self, scope):
            scope.fill(self.tensor, 1)

    for _ in range(4):
        pipeline = Pipeline()
        pipeline.tensor = await cpu_ctx.zeros(0, "f4")
        pipeline.recording = await cpu_ctx.record(pipeline.step)
    del pipeline
    gc.collect()
    await cpu_ctx.empty(0, "f4")
    assert cpu_ctx.refcount == 1
