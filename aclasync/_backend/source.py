"""Turns users' sources, headers, defines and options into one self-contained `Source`.

Nothing of the user's goes into the compiler's command line but plain flags. Defines become
``#define`` lines. Headers are read here, cleaned like any source, and handed over as copies
under plain names, because drivers mishandle ``-I`` paths with spaces, byte-order marks in
headers, and their own caches when a header changes. Every file starts with a ``#line``
directive under a stand-in name, which `Source.restore_names` swaps back in the log.
"""

from __future__ import annotations

import bisect
import contextlib
import enum
import functools
import math
import os
import re
import shlex
import shutil
import stat
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from .._core.errors import InvalidArgumentError
from .._core.signature import FILLER

_STAND_IN = "aclasync_file_{}_"
_HEADER_FOLDER = "@aclasync_headers@"
_DESCRIPTORS = "/proc/self/fd"
# O_PATH also opens a folder that may not be listed, but some builds of Python for Linux lack it.
_OPEN_FOLDER = getattr(os, "O_PATH", os.O_RDONLY)
_SHARED_TEMP = "/tmp"
_PLAIN_PATH = re.compile(r"[\w/:.~+-]+", re.ASCII)
# The sources, headers and defines of one build may have this many characters together.
_MAX_TEXT = 1 << 26
# One option may have this many characters, since shlex takes quadratic time over a long word.
_MAX_OPTION = 1 << 16

# Repeats are possessive, because re keeps about 130 bytes for each step that it may take back.
# The empty (?!) keeps Python 3.11.4 and older from losing their place after a failed repeat.
_BLANK = r"(?:[ \t]++|/\*.*?\*/|(?!))*+"
_INCLUDE = re.compile(rf'^({_BLANK}#{_BLANK}include\b{_BLANK})("[^"\n]++"|<[^>\n]++>)?', re.M)
_NO_PARAMETERS = re.compile(
    r"(\b(?:__)?kernel\b[^;{}]{0,200}?\bvoid\s++"
    r"(?:__attribute__[^;{}]{0,200}?\)\)\s*+)?[\w#]++\s*+\()(\s*+)(?:void\b)?(\s*+\))"
)
_MACRO_NAME = re.compile(r"[A-Za-z_]\w*(\([\w, .]*\))?", re.ASCII)
# If a quote or a comment is never closed, the group captures the rest of the text. Otherwise the
# search would read that rest again from each later quote, which takes quadratic time.
_QUOTED_OR_COMMENT = re.compile(
    r""""(?:\\.|[^"\\]|(?!))*+"|'(?:\\.|[^'\\]|(?!))*+'|/\*.*?\*/|//.*|((?:["']|/\*).*)"""
)
_FILE_START = re.compile(f'^#line 1 "({_STAND_IN.format("[0-9]+")})"$', re.M)
# Read as UTF-8, a text in UTF-16 or UTF-32 begins with ASCII that is padded with NULs, perhaps
# after a byte-order mark.
_WIDE_TEXT = re.compile(r"\0{0,2}\ufffd{0,2}\0{0,3}(?:[\t-~]\0{1,3}){2}")
_NEWER_LANGUAGE = re.compile(r"-cl-std=(?!CL1\.)", re.IGNORECASE)
# A file that was written this many nanoseconds ago can be written again with the same time stamp.
_FINE_TICK, _COARSE_TICK = 30_000_000, 2_000_000_000

Stamp: TypeAlias = tuple[int, int, int, int, int] | None
Stamps: TypeAlias = Mapping[str, Stamp]


class Source(NamedTuple):
    """All that decides what a build gives, apart from the device."""

    text: str
    headers: Sequence[str]
    options: str
    names: Sequence[str]
    folders: Sequence[Path] = ()
    """The folders that the compiler must search itself, which are usually none.

    Only the compiler can follow a header that a macro or ``__has_include`` names. Such a header's
    text is not in ``headers``, so a build that has folders must not be cached.
    """
    stamps: Stamps | None = None
    """Each path that was read or looked for, unless a file is too new to tell a change by that."""

    @property
    def allows_variables(self) -> bool:
        """From OpenCL C 2.0 on, a program may have variables, which a second would not share."""
        return bool(_NEWER_LANGUAGE.search(self.options))

    def write_headers(self, scratch: Path) -> tuple[str, str]:
        """Put the headers into ``scratch``. Return the text and the options that find them."""
        place = scratch.as_posix()  # Windows takes slashes too, and they need no escaping.
        for index, header in enumerate(self.headers):
            text = header.replace(_HEADER_FOLDER, place)
            (scratch / f"{index}.h").write_text(text, "utf-8", "replace", newline="\n")
        text, options = self.text.replace(_HEADER_FOLDER, place), self.options
        for index, folder in enumerate(self.folders):
            # The link's path is new in each build, so a driver's own cache cannot answer with a
            # program that was built from older headers.
            link = scratch / f"aclasync_folder_{index}_"
            try:
                link.symlink_to(folder.absolute(), target_is_directory=True)
            except OSError:
                # Windows lets few users make links. The missing one still makes the options new.
                options += _include_option(folder.absolute())
            options += _include_option(link)
        return text, options

    def with_filler_parameters(self) -> Source:
        """Give a parameter called `FILLER` to each kernel that has none."""

        def fill(text: str) -> str:
            return _NO_PARAMETERS.sub(rf"\1int {FILLER}\2\3", text)

        return self._replace(text=fill(self.text), headers=list(map(fill, self.headers)))

    def restore_names(self, log: str) -> str:
        """Return the compiler's ``log`` with the user's own file names and line numbers."""
        starts = functools.cache(_file_starts)
        parents = "|".join(re.escape(parent.as_posix()) for parent in _temporary_folders())
        scratch = rf"(?:{_DESCRIPTORS}/\d+|{parents})/aclasync_build_\w+"
        # NVIDIA and Oclgrind ignore #line in the text, and Oclgrind also in the headers' copies.
        log = re.sub(
            r"(?:<kernel>|\binput\.cl):(\d+)", lambda m: _locate(starts(self.text), int(m[1])), log
        )
        log = re.sub(
            rf"{scratch}/(\d+)\.h:(\d+)",
            lambda m: _locate(starts(self.headers[int(m[1])]), int(m[2])),
            log,
        )
        log = re.sub(
            rf"{scratch}/aclasync_folder_(\d+)_", lambda m: str(self.folders[int(m[1])]), log
        )
        return re.sub(_STAND_IN.format(r"(\d+)"), lambda m: self.names[int(m[1])], log)


def _include_option(folder: Path) -> str:
    path = folder.as_posix()
    return f" -I {path}" if _PLAIN_PATH.fullmatch(path) else f' -I "{path}"'


def _temporary_folders() -> list[Path]:
    """Return the folders that a build's files may go into, the user's own choice first."""
    own = Path(tempfile.gettempdir())
    return [own] if sys.platform == "win32" else [own, Path(_SHARED_TEMP)]


@contextlib.contextmanager
def make_scratch() -> Iterator[Path]:
    """Make a folder for `Source.write_headers`, and name it with plain characters if possible.

    No quoting gets a space through PoCL's options, or a quote through ``#include``. So on Linux the
    path leads through a descriptor of the temporary folder, whatever that is called. Elsewhere a
    temporary folder with a plain name is preferred. Windows has only one, but no quotes in names.
    """
    with contextlib.ExitStack() as stack:
        folders = _temporary_folders()
        if sys.platform == "linux" and os.path.isdir(_DESCRIPTORS):
            parent = folders[0]
            stack.callback(os.close, descriptor := os.open(parent, _OPEN_FOLDER))
            alias = Path(_DESCRIPTORS, str(descriptor))
        else:
            plain = (f for f in folders if _PLAIN_PATH.fullmatch(f.as_posix()))
            parent = alias = next((f for f in plain if os.access(f, os.W_OK)), folders[0])
        # Python would remove a TemporaryDirectory at exit, while a compiler may still be using it.
        scratch = Path(tempfile.mkdtemp(prefix="aclasync_build_", dir=parent))
        # Windows cannot remove a file that a virus scanner has open, and that must fail no build.
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield alias / scratch.name


def undefine(code: str) -> str:
    """Return directives after which no macro applies to the words of ``code``.

    Words that begin with two underscores are spared, since a driver may define those as macros.
    """
    words = re.findall(r"\b(?!__)[^\W\d]\w*", code)
    return "\n".join(f"#undef {word}" for word in dict.fromkeys(words))


def _file_starts(text: str) -> list[tuple[int, str]]:
    """Return the line of each ``#line`` directive that `_Reader` wrote, and its stand-in name."""
    starts, line, position = [], 1, 0
    for match in _FILE_START.finditer(text):
        line += text.count("\n", position, match.start())
        position = match.start()
        starts.append((line, match[1]))
    return starts


def _locate(starts: Sequence[tuple[int, str]], line: int) -> str:
    """Return the stand-in name and the line that the ``#line`` directives at ``starts`` give."""
    if before := bisect.bisect_left(starts, (line, "")):
        start, stand_in = starts[before - 1]
        return f"{stand_in}:{line - start}"
    return f"line {line}"


def gather(source: object, options: object, defines: object, folders: Sequence[object]) -> Source:
    """Read and check everything that `Scope.build` was given."""
    if defines is not None and not isinstance(defines, Mapping):
        raise InvalidArgumentError(f"defines must be a mapping of names to values, not {defines!r}")
    flags, flag_folders, flag_defines = _split_options(options)
    searched = [_folder(folder) for folder in (*flag_folders, *folders)]
    lines = [_define(*pair) for pair in (flag_defines | dict(defines or {})).items()]
    pieces = source if isinstance(source, (list, tuple)) else [source]
    if not pieces:
        raise InvalidArgumentError("the list of sources is empty")
    reader, began = _Reader(searched), time.time_ns()
    parts = [reader.prepare("".join(lines), "<defines>", None)]
    for index, piece in enumerate(pieces):
        parts.append(reader.take(piece, f"<source {index}>" if len(pieces) > 1 else "<source>"))
    reader.read_headers()
    left = [*reader.unfollowed, *searched] if reader.unfollowed else []
    stamps = (
        None if any(_is_new(stamp, began) for stamp in reader.stamps.values()) else reader.stamps
    )
    return Source("".join(parts), reader.headers, " ".join(flags), reader.names, left, stamps)


def are_unchanged(stamps: Stamps) -> bool:
    return all(_stamp(path) == stamp for path, stamp in stamps.items())


def _stamp(path: str) -> Stamp:
    """Return what changes whenever a file does, or ``None`` if there is no such file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    return found.st_mtime_ns, found.st_ctime_ns, found.st_size, found.st_ino, found.st_dev


def _is_new(stamp: Stamp, now: int) -> bool:
    if stamp is None:
        return False
    written = max(stamp[:2])
    return now - written < (_FINE_TICK if written % 1_000_000 else _COARSE_TICK)


class _Reader:
    """Follows ``#include`` lines. The compiler still decides which of them count."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.headers: list[str] = []
        self.names: list[str] = []
        self.stamps: dict[str, Stamp] = {}
        # These folders hold files that name a header indirectly, so the compiler must search them.
        self.unfollowed: dict[Path, None] = {}
        self._folders = folders
        self._indices: dict[Path, int] = {}
        self._unread: deque[Path] = deque()
        self._room = _MAX_TEXT

    def take(self, piece: object, name: str) -> str:
        if isinstance(piece, os.PathLike):
            return self.read(Path(piece))
        if not isinstance(piece, str):
            raise InvalidArgumentError(
                f"a source must be a str of OpenCL C or a Path, not {type(piece).__name__}"
            )
        if re.fullmatch(r"[^\n;{}#*]+\.\w+", piece) and not piece.lstrip().startswith("//"):
            raise InvalidArgumentError(
                f"a str is source text, but {piece!r} looks like a file name: pass Path({piece!r})"
            )
        return self.prepare(piece, name, None)

    def _is_file(self, path: Path) -> bool:
        stamp = _stamp(name := str(path))
        self.stamps.setdefault(name, stamp)
        return stamp is not None

    def read(self, path: Path) -> str:
        if not self._is_file(path):  # A pipe may give another text each time, so it counts as new.
            self.stamps[str(path)] = (time.time_ns(), 0, 0, 0, 0)
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                text = file.read(self._room + 1)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot read the source file {path}: {error}") from None
        return self.prepare(text, str(path), path.parent)

    def read_headers(self) -> None:
        """Read each header that was named so far, and those that they name, in that order."""
        while self._unread:
            self.headers.append(self.read(self._unread.popleft()))

    def prepare(self, text: str, name: str, home: Path | None) -> str:
        if "\0" in text:
            line = text.count("\n", 0, text.index("\0")) + 1
            advice = "remove it, or if this is a compiled binary, pass its OpenCL C source instead"
            if _WIDE_TEXT.match(text):
                advice = "the text looks like UTF-16 or UTF-32, so save it as UTF-8"
            raise InvalidArgumentError(
                f"{name}, line {line}, holds a NUL character, where the compiler would stop "
                f"reading: {advice}"
            )
        self._room -= len(text)
        if self._room < 0:
            raise InvalidArgumentError(
                f"with {name}, the sources, headers and defines have more than {_MAX_TEXT} "
                "characters, the most that one build takes: pass large tables as tensors"
            )
        # Compilers fail on a byte-order mark, and files that were joined have some in the middle.
        text = text.replace("\ufeff", "")
        stand_in = _STAND_IN.format(len(self.names))
        self.names.append(name)
        if "__has_include" in text:
            self.unfollowed[home or Path()] = None
        text = _INCLUDE.sub(lambda match: match[1] + self._redirect(match[2], home), text)
        return f'#line 1 "{stand_in}"\n{text}\n\n'

    def _redirect(self, target: str | None, home: Path | None) -> str:
        """Return what to include instead of ``target``, a path in quotes or angle brackets."""
        if target is None:
            self.unfollowed[home or Path()] = None
            return ""
        beside = [home] if home is not None and target[0] == '"' else []
        # Compilers look in the working directory last. A header there is read like any other, so
        # that a change to it changes the key of the cached program.
        for folder in (*beside, *self._folders, Path()):
            if self._is_file(path := folder / target[1:-1]):
                if (key := path.resolve()) not in self._indices:
                    self._indices[key] = len(self._indices)
                    self._unread.append(path)
                return f'"{_HEADER_FOLDER}/{self._indices[key]}.h"'
        # A missing file is no error yet, since an #if may skip the line. If not, the build fails.
        return target


def _folder(folder: object) -> Path:
    if not isinstance(folder, (str, os.PathLike)):
        raise InvalidArgumentError(f"an include directory must be a path, not {folder!r}")
    return Path(folder)


def _split_words(option: str) -> list[str]:
    """Split as a shell does, except that on Windows a backslash is part of a path."""
    lexer = shlex.shlex(option, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape = ""
    return list(lexer)


def _split_options(options: object) -> tuple[list[str], list[str], dict[str, str]]:
    """Sort options into plain flags, ``-I`` folders and ``-D`` defines."""
    words: list[str] = []
    if isinstance(options, str) or not isinstance(options, Iterable):
        options = [options]
    for option in options:
        if not isinstance(option, str):
            raise InvalidArgumentError(f"a build option must be a str, not {option!r}")
        if len(option) > _MAX_OPTION:
            raise InvalidArgumentError(
                f"a build option may have {_MAX_OPTION} characters, not {len(option)}: pass "
                "long macros with defines="
            )
        try:
            words += [option] if words[-1:] in (["-I"], ["-D"]) else _split_words(option)
        except ValueError as error:
            raise InvalidArgumentError(f"cannot read the option {option!r}: {error}") from None
    flags, folders, defines = [], [], {}
    remaining = iter(words)
    for word in remaining:
        if word.startswith("-I"):
            folders.append(word[2:] or next(remaining, ""))
        elif word.startswith("-D"):
            name, equals, value = (word[2:] or next(remaining, "")).partition("=")
            defines[name] = value if equals else "1"
        elif re.fullmatch(r"-[\w=.,+-]+", word, re.ASCII):
            flags.append(word)
        else:
            raise InvalidArgumentError(
                f"{word!r} is not a build option; for macros and folders whose text has spaces, "
                "use defines= and include_dirs="
            )
    return flags, folders, defines


def _define(name: object, value: object) -> str:
    if not isinstance(name, str) or not _MACRO_NAME.fullmatch(name):
        raise InvalidArgumentError(f"{name!r} is not a macro name")
    value = value.value if isinstance(value, enum.Enum) else value
    if value is None or isinstance(value, (bool, np.bool_)):
        text = "1" if value is None or value else "0"
    elif isinstance(value, (float, np.floating)):
        text = repr(float(value))
        if not math.isfinite(value):
            text = text.replace("inf", "INFINITY").replace("nan", "NAN")
        elif isinstance(value, np.float32):
            text += "f"
    elif isinstance(value, (str, int, np.integer)):
        text = str(value)
    else:
        raise InvalidArgumentError(f"the define {name} must be a str or a number, not {value!r}")
    if (
        re.search(r"[\n\r\0]", text)
        or text.rstrip().endswith(("\\", "??/"))
        or "/*" in _QUOTED_OR_COMMENT.sub(r" \1", text)
    ):
        raise InvalidArgumentError(
            f"the value of the define {name}, {text!r}, would run into the next line: it may not "
            "hold a line break, a NUL or an open comment, or end in a backslash"
        )
    return f"#define {name} {text}\n"
