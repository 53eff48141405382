"""Times implementations of the same work in turn, in one process on the same cores."""

import ctypes
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

Work = Callable[[], object]
Case = tuple[dict[str, Work], dict[str, Work], Work]
"""Our interfaces and the peers by name, and a check that they compute the same thing."""
ROUNDS = 5
SECONDS_A_TURN = 0.06


@dataclass
class Run:
    """Work that makes several steps a call. Its time is given for one step."""

    function: Callable[[int], object]
    steps: int

    def __call__(self) -> object:
        """Make the steps."""
        return self.function(self.steps)


def seconds(work: Work, repeats: int = 1) -> float:
    """Return the mean time of a call."""
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / repeats


def peak_megabytes(work: Work) -> float:
    """Return how far a call lifts the process's resident memory. Measured on Linux only."""
    if sys.platform != "linux":
        return float("nan")

    def status(key: str) -> float:
        return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def alternate(sides: Mapping[str, Work]) -> dict[str, list[float]]:
    """Return each side's time for a call, or for a step of a run, in every round."""
    repeats = {name: 1 + int(SECONDS_A_TURN / seconds(work)) for name, work in sides.items()}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, work in sides.items():
            # Lets the last side's threads stop spinning, then wakes this side's.
            time.sleep(0.02)
            if repeats[name] > 1:
                work()
            times[name].append(seconds(work, repeats[name]) / getattr(work, "steps", 1))
    return times


def compare(
    ours: Mapping[str, Work], peers: Mapping[str, Work], first_calls: Mapping[str, float]
) -> Iterator[dict[str, object]]:
    """Yield a row for each pair of one of our interfaces and one peer."""
    sides = {**ours, **peers}
    times = alternate(sides)
    memory = {name: peak_megabytes(work) for name, work in sides.items()}
    for interface in ours:
        for peer in peers:
            ratios = [b / a for a, b in zip(times[interface], times[peer], strict=True)]
            row: dict[str, object] = {"interface": interface, "peer": peer}
            for prefix, name in [("our", interface), ("peer", peer)]:
                row[f"{prefix}_ms"] = 1e3 * statistics.median(times[name])
                row[f"{prefix}_mb"] = memory[name]
                row[f"{prefix}_first_call_s"] = first_calls[name]
            yield row | {
                "ratio": statistics.median(ratios),
                "low": min(ratios),
                "high": max(ratios),
            }
