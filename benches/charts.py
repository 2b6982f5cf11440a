"""The suite's results as pictures."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

MET, MISSED = "#2a7fb8", "#d95f02"
# A bar that is further than this from its target is cut short.
WIDEST = 32


def draw(results: list[dict[str, Any]], folder: Path) -> None:
    targets(results, folder / "targets.png")
    for bench in {it["bench"] for it in results}:
        times([it for it in results if it["bench"] == bench], folder / f"{bench}.png")


def targets(results: list[dict[str, Any]], path: Path) -> None:
    """How many times better or worse than its target each figure is."""
    verdicts = [it for it in results if it["kind"] == "verdict" and it["limit"] > 0]
    if not verdicts:
        return
    figure = Figure(figsize=(11, 1 + 0.28 * len(verdicts)), layout="constrained")
    axes = figure.subplots()
    for row, it in enumerate(verdicts):
        share = min(max(it["value"] / it["limit"], 1 / WIDEST), WIDEST)
        margin = share if it["bound"] == "at least" else 1 / share
        axes.plot(
            [1, margin], [row, row], linewidth=10, solid_capstyle="butt", color=MET if it["met"] else MISSED
        )
    axes.axvline(1, color="black")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("times better than the target; to the left of 1 it is missed")
    axes.set_yticks(
        range(len(verdicts)), [f"{it['row']}: {it['name']} = {it['value']:.3g}" for it in verdicts]
    )
    axes.invert_yaxis()
    figure.savefig(path)


def times(results: list[dict[str, Any]], path: Path) -> None:
    timed = [it for it in results if it["kind"] == "samples" and it["unit"] == "ms"]
    if not timed:
        return
    figure = Figure(figsize=(11, 1 + 0.28 * len(timed)), layout="constrained")
    axes, rows = figure.subplots(), range(len(timed))
    axes.hlines(rows, [it["p50"] for it in timed], [it["p99"] for it in timed], color=MET)
    axes.plot([it["p50"] for it in timed], rows, "o", color=MET)
    axes.set_xscale("log")
    axes.set_xlabel("milliseconds, from p50 to p99")
    axes.set_yticks(rows, [f"{it['row']}: {it['name']}" for it in timed])
    axes.grid(axis="x")
    axes.invert_yaxis()
    figure.savefig(path)
