"""Samples, their percentiles, and verdicts on targets.

Everything is printed. If `BENCH_RESULTS` names a file, it is also added to that as lines of JSON, for `suite.py`.
"""

import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

MB = 1_000_000


def record(kind: str, name: str, **fields: object) -> None:
    if path := os.environ.get("BENCH_RESULTS"):
        with open(path, "a") as results:
            print(json.dumps({"kind": kind, "name": name, **fields}), file=results)


def heading(name: str, text: str | None) -> None:
    load = os.getloadavg()[0]
    print(f"{name}: {text} (load {load:.1f})", flush=True)
    record("row", name, text=text, load=load)


def context(name: str, text: str) -> None:
    """What the figures that follow were measured on."""
    print(f"{name}: {text}", flush=True)
    record("context", name, text=text)


def percentile(samples: list[float], rank: int) -> float:
    """By nearest rank, so with fewer than 100 samples p99 is the largest."""
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


class Samples:
    """Figures in one unit, by the name of what was measured."""

    def __init__(self, unit: str, scale: float = 1) -> None:
        self.unit, self.scale = unit, scale
        self.samples: defaultdict[str, list[float]] = defaultdict(list)

    def show(self) -> None:
        """The spread is the distance between the quartiles, over the median."""
        for name, samples in self.samples.items():
            p25, p50, p75, p99 = (percentile(samples, rank) * self.scale for rank in [25, 50, 75, 99])
            spread, unit, count = (p75 - p25) / p50 if p50 else 0, self.unit, len(samples)
            print(
                f"  {name:<52} p50 {p50:9.1f} {unit}   p99 {p99:9.1f} {unit}   spread {spread:4.0%}   n={count}"
            )
            record("samples", name, unit=unit, p50=p50, p99=p99, spread=spread, count=count)

    def ratio(self, name: str, baseline: str) -> float:
        return percentile(self.samples[name], 50) / percentile(self.samples[baseline], 50)


class Times(Samples):
    """Seconds, which are shown as milliseconds."""

    def __init__(self) -> None:
        super().__init__("ms", 1000)

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.samples[name].append(time.perf_counter() - start)

    def add(self, name: str, stages: dict[str, float]) -> None:
        for stage, seconds in stages.items():
            self.samples[f"{name}: {stage}"].append(seconds)

    def compare(self, name: str, baseline: str, limit: float) -> None:
        at_most(f"{name} / {baseline}", self.ratio(name, baseline), limit)


def figure(name: str, value: float) -> None:
    """One that has no target."""
    print(f"         {name} = {value:.2f}", flush=True)
    record("figure", name, value=value)


def at_most(name: str, value: float, limit: float, detail: str = "") -> None:
    verdict(name, value, "at most", limit, value <= limit, detail)


def at_least(name: str, value: float, limit: float, detail: str = "") -> None:
    verdict(name, value, "at least", limit, value >= limit, detail)


def verdict(name: str, value: float, bound: str, limit: float, is_met: bool, detail: str) -> None:
    words = f"{name} = {value:.2f}; {bound} {limit}" + (f" ({detail})" if detail else "")
    print(f"  {'met   ' if is_met else 'MISSED'} {words}", flush=True)
    record("verdict", name, value=value, bound=bound, limit=limit, met=is_met, detail=detail)
