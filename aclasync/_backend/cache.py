"""Compiled programs and tunings on disk. Whatever goes wrong here costs only their making."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import platformdirs

from .._core.signature import Declaration, KernelInfo
from .._core.structs import Member, Struct
from .protocol import Compiled

_log = logging.getLogger("aclasync")
# This number is part of each entry's key. Raise it whenever the same source would be inspected or
# stored differently, so that older entries are no longer found.
_FORMAT = 6
_MAX_ENTRIES = 512


def entry_for(*identity: object, suffix: str = "program") -> Path:
    """Return the file for the work that ``identity``, plain JSON values, describes in full."""
    folder = os.environ.get("ACLASYNC_CACHE_DIR") or platformdirs.user_cache_dir("aclasync")
    digest = hashlib.sha256(json.dumps([_FORMAT, *identity]).encode()).hexdigest()
    return Path(folder, f"{digest}.{suffix}")


def load(entry: Path) -> Compiled | None:
    try:
        # A zip file has a checksum for each member, so a damaged binary never reaches the driver.
        with zipfile.ZipFile(entry) as archive:
            name, kernels, log, options, has_variables, count = json.loads(archive.read("index"))
            binaries = [archive.read(str(index)) for index in range(count)]
        if name != entry.name:
            return None
        infos = [
            KernelInfo(kernel[0], kernel[1], list(map(_declaration, kernel[2])), *kernel[3:])
            for kernel in kernels
        ]
    except Exception as error:
        _log.debug("no cached program in %s: %r", entry, error)
        return None
    with contextlib.suppress(OSError):
        entry.touch()  # `store` removes the oldest entries, and this one is still in use.
    return Compiled(infos, binaries, log, options, has_variables)


def _declaration(fields: list[Any]) -> Declaration:
    struct = fields.pop()
    return Declaration(*fields)._replace(struct=struct and _struct(*struct))


def _struct(size: int, stored: list[list[Any]]) -> Struct:
    members = [
        Member(name, offset, nbytes, _struct(*element) if isinstance(element, list) else element)
        for name, offset, nbytes, element in stored
    ]
    return Struct(size, members)


def store(entry: Path, compiled: Compiled) -> None:
    facts = [compiled.kernels, compiled.log, compiled.options, compiled.has_variables]
    index = [entry.name, *facts, len(compiled.binaries)]
    binaries = {str(number): binary for number, binary in enumerate(compiled.binaries)}
    _write(entry, {"index": json.dumps(index).encode(), **binaries})


def remember(entry: Path, value: object) -> None:
    """Keep a plain JSON value."""
    _write(entry, {"index": json.dumps([entry.name, value]).encode()})


def recall(entry: Path) -> Any:
    """Return what `remember` has kept, or ``None``."""
    try:
        with zipfile.ZipFile(entry) as archive:
            name, value = json.loads(archive.read("index"))
    except Exception as error:
        _log.debug("nothing is cached in %s: %r", entry, error)
        return None
    return value if name == entry.name else None


def _write(entry: Path, members: dict[str, bytes]) -> None:
    # The process may end during a cancelled build. The draft then ages out as an entry does.
    draft = entry.with_stem(f"draft_{uuid.uuid4().hex}")
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with zipfile.ZipFile(draft, "w") as archive:
                for name, contents in members.items():
                    archive.writestr(name, contents)
            draft.replace(entry)
        finally:
            draft.unlink(missing_ok=True)
        alike = sorted(entry.parent.glob(f"*{entry.suffix}"), key=os.path.getmtime)
        for stale in alike[:-_MAX_ENTRIES]:
            stale.unlink()
    except OSError as error:
        _log.debug("cannot write the cache entry %s: %r", entry, error)
