"""Building: sources, headers, defines and options, and errors that point at the user's line."""

import enum
import re
import tempfile

import numpy as np
import pytest

from aclasync import BuildError, InvalidArgumentError

from ...helpers.checks import refused
from ...helpers.contexts import one_context
from ...helpers.device import IS_OCLGRIND, KEEPS_WARNINGS
from ...helpers.programs import answer_of

anyio_backend, root, scope = one_context()

KERNEL = "__kernel void answer(__global int *out) { out[0] = ANSWER; }\n"
BOM = b"\xef\xbb\xbf"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


async def test_a_list_of_texts_and_files_as_editors_leave_them(scope, tmp_path):
    folder = tmp_path / "mes données (v2) 'a' \"b\""
    files = {
        "bom.cl": BOM + b'#include "en t\xc3\xaate.h"\n',
        "en tête.h": BOM + b"#define A 1 // no newline at the end",
        "crlf.cl": b"#define B \\\r\n 20\r\n// a comment that ends in a backslash \\",
        "latin.cl": b"/* caf\xe9 \xb5m */\n#define C 300 // \xe9\n",
    }
    write(folder, files)
    source = [
        folder / "bom.cl",
        folder / "crlf.cl",
        "\ufeff#define D \\\r\n 4000\r\n// café",
        folder / "latin.cl",
        "#define ANSWER (A + B + C + D)",
        KERNEL,
    ]
    assert await answer_of(scope, source) == 4321


async def test_where_headers_are_found(scope, tmp_path, monkeypatch):
    files = {
        "src/main.cl": '#include "a.h"\n  #  include <b.h> // why\n#include"sub/c.h"\n'
        '#include "e.h"\n#include <f.h>\n#define ANSWER (A + B + C + D + E + F)\n' + KERNEL,
        "src/a.h": "#define A 1",
        "first dir/a.h": "#error a quoted header is looked for beside its includer first",
        "src/b.h": "#error a header in angle brackets is not looked for beside its includer",
        "first dir/b.h": "#define B 20",
        "second/b.h": "#error the folders are searched in order",
        "src/sub/c.h": '#include "../sub/d.h"\n#define C 300',
        "src/sub/d.h": "#define D 4000",
        "second/e.h": "#define E 50000",
        "by option/f.h": "#define F 600000",
    }
    write(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    settings = {"include_dirs": [tmp_path / "first dir", "second"], "options": ["-I", "by option"]}
    assert await answer_of(scope, tmp_path / "src/main.cl", **settings) == 654321


async def test_headers_that_are_guarded_circular_or_not_needed(scope, tmp_path):
    files = {
        "a.h": '#ifndef A_H\n#define A_H\n#include "b.h"\nint a(void) { return 1; }\n#endif',
        "b.h": '#pragma once\n#include "a.h"\nint b(void) { return 20; }',
    }
    write(tmp_path, files)
    source = """
        #include "a.h"
        #include "b.h"
        #include "./b.h"
        #if 0
        #include "absent.h"
        #endif
        /*
        #include "absent.h"
        */
        #define ANSWER (a() + b())
    """
    assert await answer_of(scope, [source, KERNEL], include_dirs=tmp_path) == 21


INCLUDES = {
    "a define": "#include GIVEN",
    "conditional": '#if 1\n#define H "one.h"\n#else\n#define H "two.h"\n#endif\n#include H',
    "a macro of a macro": "#define H GIVEN\n#include H",
    "stringified": "#define QUOTE(name) #name\n#include QUOTE(one.h)",
    "among comments": '/* a */ #include /* b */ "one.h"',
    "if it exists": '#if __has_include("one.h")\n#include "one.h"\n#endif',
}


@pytest.mark.parametrize("lines", INCLUDES.values(), ids=INCLUDES)
async def test_unusual_ways_to_name_a_header(scope, tmp_path, lines):
    settings = {"defines": {"GIVEN": '"one.h"'}, "include_dirs": [tmp_path]}
    for answer in (1, 3):  # the second would be stale if the cache did not know the header
        write(tmp_path, {"one.h": f"#define ANSWER {answer}", "two.h": "#define ANSWER 2"})
        assert await answer_of(scope, [lines, KERNEL], **settings) == answer


async def test_texts_that_the_user_joined_may_each_have_a_byte_order_mark(scope):
    assert await answer_of(scope, f"\ufeff#define ANSWER 1\n\ufeff{KERNEL}") == 1


async def test_a_member_of_an_enum_is_defined_as_its_value(scope):
    member = enum.Enum("Mode", {"FAST": 6}, type=int).FAST
    assert await answer_of(scope, KERNEL, defines={"ANSWER": member}) == 6


async def test_defines_keep_their_text_and_their_type(scope):
    source = """
    __kernel void show(__global float *out, __global char *text) {
        float values[] = {SUM, NEGATIVE, 1-NEGATIVE, SMALL, sizeof(SINGLE), LOWEST, YES, NO, BARE,
                          SQUARE(3), (TYPE)-1, LETTER, NOTED, JOINED, APART, FLAG, EMPTY 5};
        for (int i = 0; i < 17; i++) out[i] = values[i];
        for (int i = 0; i < sizeof(TEXT) - 1; i++) text[i] = TEXT[i];
    #ifdef INJECTED
    #error a value became an option
    #endif
    }"""
    text = 'it\'s \\ "a" -D INJECTED /* // $HOME'
    cases = {
        "SUM": ("1 + 2", 3),
        "NEGATIVE": (np.int64(-4), -4),
        "SMALL": (2.0**-20, 2.0**-20),
        "SINGLE": (np.float32(1), 4),
        "LOWEST": (-np.inf, -np.inf),
        "YES": (True, 1),
        "NO": (False, 0),
        "BARE": (None, 1),
        "SQUARE(x)": ("((x) * (x))", 9),
        "TYPE": ("unsigned char", 255),
        "LETTER": ("'\"'", 34),
        "NOTED": ("7 // -D INJECTED", 7),
    }
    defines = {name: value for name, (value, _) in cases.items()}
    defines |= {"EMPTY": "", "TEXT": '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", text))}
    options = ["-DJOINED=8 -DFLAG -cl-mad-enable", "-D", "APART=4 + 5"]
    program = await scope.build(source, defines=defines, options=options)
    out, letters = await scope.empty(17, np.float32), await scope.empty(len(text), np.int8)
    scope.launch(program.show, out, letters, global_size=1)
    expected = [number for _, number in cases.values()]
    assert (await out.read()).tolist() == [*expected[:2], 5, *expected[2:], 8, 9, 1, 5]
    assert (await letters.read()).tobytes().decode() == text


@pytest.mark.parametrize(
    ("settings", "match"),
    [
        ({"defines": {"A": "1\n#define B 2"}}, "define A.*line break"),
        ({"defines": {"A": "1\r2"}}, "define A.*line break"),
        ({"defines": {"A": "1\\"}}, "define A.*backslash"),
        ({"defines": {"A": "1 /* open"}}, "define A.*comment"),
        ({"defines": {"A": "1\0"}}, "define A.*NUL"),
        ({"defines": {"A B": 1}}, "'A B' is not a macro name"),
        ({"defines": {"A\n": 1}}, "not a macro name"),
        ({"defines": {"A": [1]}}, "define A must be"),
        ({"options": "-D"}, "not a macro name"),
        ({"options": "fast"}, "'fast' is not a build option"),
        ({"options": '-DA="1'}, "quotation"),
    ],
)
async def test_defines_and_options_that_would_leak_are_refused(root, scope, settings, match):
    with refused(root, InvalidArgumentError, match):
        await scope.build(KERNEL, **settings)


async def test_options_reach_the_compiler(scope):
    source = ["#define ANSWER __OPENCL_C_VERSION__", KERNEL]
    assert await answer_of(scope, source, options="-cl-mad-enable -cl-std=CL1.1") == 110


async def test_an_unknown_option_is_named(root, scope):
    with refused(root, BuildError, "-cl-no-such-option"):
        await scope.build(KERNEL, defines={"ANSWER": 1}, options="-cl-no-such-option")


async def test_sources_that_cannot_be_read_name_the_cause(root, scope, tmp_path):
    files = {"nul.h": b"\n\nint a;\0", "wide.cl": KERNEL.encode("utf-16")}
    write(tmp_path, files)
    for source, match in [
        ("// one\n// two \0\n" + KERNEL, "line 2.*NUL"),
        ('#include "nul.h"', r"nul\.h, line 3.*NUL"),
        (tmp_path / "wide.cl", r"wide\.cl.*NUL.*UTF-8"),
        ("blur.cl", r"Path\('blur.cl'\)"),
        (str(tmp_path / "my kernels" / "blur.cl"), "looks like a file name"),
        (tmp_path / "absent.cl", r"absent\.cl.*No such file"),
        (tmp_path, "directory"),
        ([], "empty"),
    ]:
        with refused(root, InvalidArgumentError, match):
            await scope.build(source, include_dirs=[tmp_path])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
async def test_wide_text_is_told_from_a_binary(scope, tmp_path, encoding):
    write(tmp_path, {"wide.cl": KERNEL.encode(encoding)})
    with pytest.raises(InvalidArgumentError, match="save it as UTF-8"):
        await scope.build(tmp_path / "wide.cl")


@pytest.mark.parametrize(
    "start",
    [b"\x7fELF\2\1\1", b"\3\2#\7\0\0\1", b"BC\xc0\xde5\x14", b"poclbin", b"\xcf\xfa\xed\xfe"],
)
async def test_a_compiled_binary_is_not_mistaken_for_wide_text(scope, tmp_path, start):
    write(tmp_path, {"kernel.bin": start + bytes(64)})
    with pytest.raises(InvalidArgumentError, match=r"kernel\.bin.*compiled binary") as caught:
        await scope.build(tmp_path / "kernel.bin")
    assert "UTF" not in str(caught.value)


async def test_long_runs_of_blanks_comments_and_quotes(scope, tmp_path):
    write(tmp_path, {"one.h": "#define ANSWER 1"})
    gap = " \t" * 100_000 + "/* a */" * 30_000
    source = [f'{gap}#{gap}include{gap}"one.h"', "/* " * 100_000 + "*/", KERNEL]
    defines = {"TEXT": '"' + '\\"/*' * 100_000 + '"'}
    assert await answer_of(scope, source, defines=defines, include_dirs=tmp_path) == 1
    for value in ("/* " * 100_000, '"' + '\\"' * 100_000 + "/*"):
        with pytest.raises(InvalidArgumentError, match="open comment"):
            await scope.build(KERNEL, defines={"TEXT": value})


async def test_a_long_chain_of_headers(scope, tmp_path):
    """Guards can keep the compiler from going deep, but every header is read all the same."""
    guarded = '#ifndef H{0}\n#define H{0}\n#include "{1}.h"\n#endif\n'
    write(tmp_path, {f"{n}.h": guarded.format(n, n + 1) for n in range(1000)})
    write(tmp_path, {"1000.h": "#define ANSWER 1"})
    source = ['#if 0\n#include "0.h"\n#endif\n#include "990.h"', KERNEL]
    assert await answer_of(scope, source, include_dirs=tmp_path) == 1
    with pytest.raises(BuildError, match="nested too deeply"):
        await scope.build(['#include "0.h"', KERNEL], include_dirs=tmp_path)


async def test_too_much_text_is_refused(root, scope, tmp_path):
    half = " " * (1 << 25)
    write(tmp_path, {"half.h": half})
    with refused(root, InvalidArgumentError, rf"half\.h.*more than {1 << 26} characters"):
        await scope.build([half, '#include "half.h"'], include_dirs=tmp_path)
    with refused(root, InvalidArgumentError, f"{1 << 16} characters.*defines="):
        await scope.build(KERNEL, options="-DANSWER=" + "0" * (1 << 16))


@pytest.mark.parametrize("name", ["Jo Smith", "a \"b\" 'c' -DX", "é\\ $x;??", "a\nb", "\udce9"])
async def test_the_temporary_folder_may_have_any_name(scope, tmp_path, monkeypatch, name):
    write(tmp_path, {"one.h": "#define ONE 1", "two.h": "\n#define TWO 2\n#warning mind the gap"})
    (temporary := tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    source = ['#include "one.h"\n#define H "two.h"\n#include H\n#define ANSWER ONE + TWO', KERNEL]
    assert await answer_of(scope, source, include_dirs=tmp_path) == 3
    program = await scope.build(source, include_dirs=tmp_path)
    if KEEPS_WARNINGS:
        assert f"{tmp_path}/two.h:3:" in program.build_log
    assert not list(temporary.iterdir())


async def test_errors_point_at_the_users_own_files_and_lines(root, scope, tmp_path):
    folder = tmp_path / "é t é"
    files = {
        "main.cl": BOM + b'// one\r\n#include "inner.h"\r\n\r\nint f(void) { return in_main; }\r\n',
        "inner.h": "\n" * 6 + "int g(void) { return in_header; }\n",
    }
    write(folder, files)
    source = ["\n\n", folder / "main.cl", "\nint h(void) { return in_text; }"]
    with refused(root, BuildError) as caught:
        await scope.build(source, defines={"A": 1, "B": 2})
    log = caught.value.log
    for place, name in [
        (f"{folder}/main.cl:4:", "in_main"),
        (f"{folder}/inner.h:7:", "in_header"),
        ("<source 2>:2:", "in_text"),
    ]:
        assert re.search(f"{re.escape(place)}.*{name}", log), log
    assert log in str(caught.value)


async def test_a_missing_header_is_named_with_the_line_that_wants_it(root, scope):
    with refused(root, BuildError, r"<source>:3:.*absent\.h"):
        await scope.build('\n\n#include "absent.h"\n' + KERNEL)


@pytest.mark.skipif(IS_OCLGRIND, reason="the simulator would put the mistake in its report")
async def test_a_call_of_a_function_with_no_body_is_a_build_error(root, scope):
    with refused(root, BuildError, "elsewhere"):
        await scope.build(["int elsewhere(void);\n#define ANSWER elsewhere()", KERNEL])


async def test_a_source_with_no_kernels(scope):
    program = await scope.build("int helper(void) { return 1; }")
    assert not program.kernels


@pytest.mark.skipif(not KEEPS_WARNINGS, reason="the driver has no log of a build that succeeds")
async def test_warnings_are_kept_in_the_log(scope):
    program = await scope.build(["\n#warning mind the gap\n#define ANSWER 271828", KERNEL])
    assert re.search(r"<source 0>:2:.*mind the gap", program.build_log)


async def test_a_log_from_the_drivers_own_cache_may_name_other_files(scope):
    """PoCL keeps one log for all sources that are the same once they are preprocessed."""
    source = "#warning mind the gap\n#define ANSWER 314159\n" + KERNEL
    assert await answer_of(scope, ["", "", "", source]) == await answer_of(scope, source) == 314159
