"""A run's rows as a Markdown table and as a plot."""

from __future__ import annotations

import os
import platform
import textwrap
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyopencl as cl
from matplotlib.figure import Figure

from .harness import OURS, Goal, Row

HEADER = "| what | median (quartiles) | result |\n| --- | --- | --- |"


def machine(device: cl.Device) -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("pyopencl", "trio", "numpy"))
    return (
        f"{device.name.strip()} ({device.platform.name}, driver {device.driver_version}), "
        f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, {libraries}."
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _result(goal: Goal) -> str:
    is_ratio = "against" in goal.what or "times" in goal.what
    return f"{goal.what}: {goal.value:.2f}x" if is_ratio else f"{_number(goal.value)} {goal.what}"


def _result_with_goal(goal: Goal) -> str:
    text = _result(goal)
    for word, bound in (("at least", goal.least), ("at most", goal.most)):
        if bound is not None:
            text += f" (goal {word} {_number(bound)}: {'met' if goal.met else '**missed**'})"
    return text


def line(row: Row, *, with_goals: bool = False) -> str:
    """Return a row of the table. The goals are for the console, and the manual leaves them out."""
    results = map(_result_with_goal if with_goals else _result, row.goals)
    figures = []
    for name, samples in row.samples.items():
        low, middle, high = map(_number, np.percentile(samples, [25, 50, 75]))
        spread = f" ({low} to {high})" if len(samples) > 1 else ""
        figures.append(f"{name}: {middle} {row.unit}{spread}")
    return f"| {row.name} | {'<br>'.join(figures)} | {'<br>'.join(results)} |"


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """One panel for each row that has peers, with a bar for each contestant's time."""
    rows = [row for row in rows if OURS in row.samples and len(row.samples) > 1 and row.unit != "%"]
    if not rows:
        return
    figure = Figure((12, 0.6 + 1.35 * -(-len(rows) // 2)), layout="constrained")
    figure.suptitle(f"{title}: shorter is faster; lines span the quartiles")
    for index, row in enumerate(rows, 1):
        axes = figure.add_subplot(-(-len(rows) // 2), 2, index)
        low, middle, high = np.array(
            [np.percentile(s, [25, 50, 75]) for s in row.samples.values()]
        ).T
        colours = ["tab:orange" if name == OURS else "silver" for name in row.samples]
        bars = axes.barh(
            list(row.samples), middle, xerr=[middle - low, high - middle], color=colours
        )
        axes.bar_label(bars, [f"{_number(m)} {row.unit}" for m in middle], padding=4, fontsize=9)
        axes.set_title(textwrap.fill(row.name, 48), loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.25 * high.max()))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=80)
