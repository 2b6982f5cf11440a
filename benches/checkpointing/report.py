"""Samples, their percentiles, and verdicts on targets."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

MB = 1_000_000


def percentile(samples: list[float], rank: int) -> float:
    """By nearest rank, so with fewer than 100 samples p99 is the largest."""
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


class Times:
    """Seconds, by the name of what was timed."""

    def __init__(self) -> None:
        self.samples: defaultdict[str, list[float]] = defaultdict(list)

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.samples[name].append(time.perf_counter() - start)

    def add(self, name: str, stages: dict[str, float]) -> None:
        for stage, seconds in stages.items():
            self.samples[f"{name}: {stage}"].append(seconds)

    def show(self) -> None:
        for name, samples in self.samples.items():
            p50, p99 = (percentile(samples, rank) * 1000 for rank in [50, 99])
            print(f"  {name:<52} p50 {p50:9.1f} ms   p99 {p99:9.1f} ms   n={len(samples)}")

    def compare(self, name: str, baseline: str, limit: float) -> None:
        ratio = percentile(self.samples[name], 50) / percentile(self.samples[baseline], 50)
        at_most(f"{name} / {baseline}", ratio, limit)


def at_most(name: str, value: float, limit: float) -> None:
    print(f"  {'met   ' if value <= limit else 'MISSED'} {name} = {value:.2f}; at most {limit}", flush=True)


def at_least(name: str, value: float, limit: float) -> None:
    print(f"  {'met   ' if value >= limit else 'MISSED'} {name} = {value:.2f}; at least {limit}", flush=True)
