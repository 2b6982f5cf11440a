"""Runs every benchmark, and writes the results as JSON, a table and charts.

Run it with `make bench`, or `make bench-quick` for a few samples of the main figures. It needs root. It uses Firecracker and
ublk where they work. It fails if a benchmark does, and not if a target is missed.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import charts

HERE = Path(__file__).resolve().parent
FULL = {name: "" for name in ["devices", "checkpoints", "starts", "proxy", "import", "cluster", "scale"]}
QUICK = {
    "devices": "warm layers cold ingest --rounds 2 --seconds 1 --mib 64 --ingest-mib 256",
    "checkpoints": "starts share pause steps --rounds 5 --steps 10",
}
# What AgentENV states, in milliseconds, and the row and the samples that are the same thing here.
STATED = [
    ("Start", 50, "share", "create"),
    ("Resume", 50, "share", "resume"),
    ("Pause with 64 MiB dirty, until it is captured", 100, "pause", "pause: captured"),
    ("Snapshot after a step", 100, "steps", "step: reply"),
]

Result = dict[str, Any]


def run(bench: str, flags: str) -> tuple[list[Result], bool]:
    """Returns what it measured, each with its row and context, and whether it ran to its end."""
    print(f"\n== {bench}", flush=True)
    with tempfile.NamedTemporaryFile("r") as lines:
        env = os.environ | {"BENCH_RESULTS": lines.name, "PYTHONPATH": str(HERE.parent / "examples")}
        status = subprocess.run(
            [sys.executable, "-B", HERE / f"{bench}.py", *flags.split()], env=env, check=False
        )
        results, known = [], {"bench": bench, "row": bench}
        for line in map(json.loads, lines):
            if line["kind"] == "row":
                known |= {"row": line["name"], "about": line["text"], "load": line["load"]}
            elif line["kind"] == "context":
                known[line["name"]] = line["text"]
            else:
                results.append(known | line)
    return results, status.returncode == 0


def host() -> Result:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.processor(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        # This is how the lab host sees its files.
        "emulated": "rootfstype=virtiofs root=host" in Path("/proc/cmdline").read_text(),
        "date": time.strftime("%F"),
    }


def stated_figures(results: list[Result], machine: Result) -> list[str]:
    if machine["emulated"] or not any(it.get("VMM") == "Firecracker" for it in results):
        return [
            "AgentENV's stated times are not checked: that takes Firecracker on real KVM, and guests here are emulated."
        ]
    lines = ["| AgentENV states | Under | p50 | p99 | |", "|---|---|---|---|---|"]
    for what, limit, row, name in STATED:
        for it in (it for it in results if (it["kind"], it["row"], it["name"]) == ("samples", row, name)):
            met = "Met" if it["p50"] < limit else "**Missed**"
            lines.append(f"| {what} | {limit} ms | {it['p50']:.1f} ms | {it['p99']:.1f} ms | {met} |")
    return lines


def table(results: list[Result], machine: Result, failed: list[str]) -> str:
    lines = ["# Results", "", "{cpu}, {cores} cores, Linux {kernel}, {date}.".format(**machine), ""]
    lines += [f"**These did not run to their end: {', '.join(failed)}.**", ""] if failed else []
    lines += [
        *stated_figures(results, machine),
        "",
        "| Row | What | Measured | Target | |",
        "|---|---|---|---|---|",
    ]
    for it in results:
        if it["kind"] == "verdict":
            met = "Met" if it["met"] else "**Missed**"
            lines.append("| {row} | {name} | {value:.3g} | {bound} {limit} | ".format(**it) + met + " |")
        elif it["kind"] in {"figure", "note"}:
            lines.append(
                f"| {it['row']} | {it['name']} | {it.get('text') or format(it['value'], '.3g')} | | |"
            )
    lines += ["", "| Row | Samples of | p50 | p99 | Spread | Count |", "|---|---|---|---|---|---|"]
    each = "| {row} | {name} | {p50:,.1f} {unit} | {p99:,.1f} {unit} | {spread:.0%} | {count} |"
    return "\n".join(lines + [each.format(**it) for it in results if it["kind"] == "samples"]) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benches", nargs="*", metavar="BENCH", help=f"some of {', '.join(FULL)}")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--output", type=Path, default=HERE.parent / "target/bench/results", help="a folder")
    options = parser.parse_args()
    plan = QUICK if options.quick else FULL
    if unknown := set(options.benches) - set(plan):
        parser.error(f"there is no benchmark {unknown.pop()}; choose from {', '.join(plan)}")
    if os.geteuid() != 0:
        parser.error("running VMs and devices needs root")

    options.output.mkdir(parents=True, exist_ok=True)
    results, failed, machine = list[Result](), list[str](), host()
    for bench in options.benches or plan:
        measured, is_whole = run(bench, plan[bench])
        results += measured
        failed += [] if is_whole else [bench]
        # After each, since the whole takes hours.
        (options.output / "results.json").write_text(
            json.dumps({"host": machine, "failed": failed, "results": results}, indent=1)
        )
        (options.output / "results.md").write_text(table(results, machine, failed))
    charts.draw(results, options.output)
    print("", *stated_figures(results, machine), f"The results are in {options.output}.", sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
