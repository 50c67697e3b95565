"""The command line that the examples on frames share."""

import argparse
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import trio
from sources import Frame, UnreadableError, find_frames

from aclasync import AclError

Run: TypeAlias = Callable[[Sequence[Frame], Path, str | None], Awaitable[bool]]
Verdict: TypeAlias = tuple[bool, str]  # whether a frame's result is right, and a line about it

EPILOG = """An unreadable frame is reported and skipped. The exit status is 1 if a result differs
from SciPy's, or if no frame could be read."""


def main(run: Run, description: str | None, out: Path) -> int:
    """Call ``run(frames, out, device)``, which returns whether all went well."""
    parser = argparse.ArgumentParser(description=description, epilog=EPILOG)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="PNG, TIFF or JPEG frames (default: scikit-image's)"
    )
    parser.add_argument("--out", type=Path, default=out, help="for results (default: %(default)s)")
    parser.add_argument("--device", help="part of its name (default: the best GPU, else a CPU)")
    args = parser.parse_args()

    frames = find_frames(args.folder)
    homes = {os.path.dirname(os.path.realpath(frame.path)) for frame in frames}
    if os.path.realpath(args.out) in homes | {os.path.realpath(frames[0].path.parent)}:
        sys.exit(f"{args.out} holds the frames themselves: choose another folder with --out")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        went_well = trio.run(run, frames, args.out, args.device)
    except* (AclError, OSError) as errors:
        sys.exit("\n".join(map(str, errors.exceptions)))
    return 0 if went_well else 1


def fresh(path: Path) -> Path:
    """Remove an earlier result, which might be a link to some other file."""
    path.unlink(missing_ok=True)
    return path


async def report(frames: Sequence[Frame], verdicts: AsyncIterator[Verdict]) -> bool:
    """Print a line for each frame. Returns whether some were read, and all of those are right."""
    checks = []
    for frame in frames:
        try:
            is_right, text = await anext(verdicts)
        except UnreadableError as error:  # a stream raises it in that frame's place, and goes on
            print(error)
        else:
            checks.append(is_right)
            print(f"{'ok' if is_right else 'MISMATCH'}  {frame.label}: {text}")
    return bool(checks) and all(checks)
