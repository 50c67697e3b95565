"""Where things are in the repository."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
KERNEL_FILES = ROOT / "tests" / "kernels"
