"""A way to run a program in a process of its own."""

import os
import subprocess
import sys
import textwrap


def run_python(code, *, env=None, cwd=None, timeout=120):
    """Run a program in a new process, with warnings as errors."""
    return subprocess.run(
        [sys.executable, "-W", "error", "-c", textwrap.dedent(code)],
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
