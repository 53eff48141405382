"""Run groups of benchmarks and record them: `python -m benchmarks FOLDER [GROUP ...]`."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from benchmarks import end_to_end, harness, hmc, scaling, structures
from notebooks.support import records
from notebooks.support.parameters import unknown

# "small" and "large" are the shapes that were profiled. The others check the ratios.
CASES: dict[str, tuple[Callable[..., harness.Case], str, dict[str, tuple[Any, ...]]]] = {
    "end_to_end": (
        end_to_end.case,
        "{}, batch {}, K {}, width {}, {} steps",
        {
            "small": ("softplus", 32, 8, 32, 10),
            "large": ("softplus", 512, 8, 64, 10),
            "other small": ("softplus", 24, 12, 48, 8),
            "other large": ("softplus", 300, 16, 96, 6),
            "GMM small": ("gmm", 32, 8, 0, 10),
            "GMM large": ("gmm", 512, 8, 0, 10),
        },
    ),
    "hmc": (
        hmc.case,
        "{}, {} × {} chains, width {}",
        {
            "small": ("relu", 32, 8, 32),
            "large": ("relu", 128, 25, 64),
            "other small": ("relu", 20, 10, 48),
            "other large": ("relu", 200, 12, 96),
            "GMM small": ("gmm", 32, 8, 0),
            "GMM large": ("gmm", 128, 25, 0),
        },
    ),
    "matching": (
        structures.matching,
        "{} scores, batch {}, d = {}, {} samples",
        {
            "small": ("random", 10, 10, 5),
            "large": ("random", 10, 100, 5),
            "other small": ("sorting", 16, 15, 3),
            "other large": ("sorting", 6, 150, 4),
        },
    ),
    "top_k": (
        structures.top_k,
        "{} queries, {} candidates, k = {}",
        {
            "small": (100, 100, 5),
            "large": (100, 1000, 5),
            "other small": (64, 150, 9),
            "other large": (150, 600, 3),
        },
    ),
}


def _beside_peers(group: str) -> Iterator[dict[str, object]]:
    build, template, shapes = CASES[group]
    for case, arguments in shapes.items():
        ours, peers, check = build(*arguments)
        first_calls = {name: harness.seconds(work) for name, work in (ours | peers).items()}
        check()
        shape = template.format(*arguments).replace(", width 0", "")
        for row in harness.compare(ours, peers, first_calls):
            yield {"case": case, "shape": shape} | row


def main(folder: str, *groups: str) -> None:
    """Run the groups, or all of them."""
    known = [*CASES, "scaling"]
    for group in set(groups) - set(known):
        sys.exit(f"error: {unknown('group', group, known)}")
    # Among thousands of short chains, one is now and then still for ten draws.
    warnings.filterwarnings("ignore", ".*chains never moved")
    for group in groups or known:
        start = time.perf_counter()
        if group == "scaling":
            rows = pd.DataFrame([*scaling.growth(), *scaling.estimator(), *scaling.cold_starts()])
        else:
            rows = pd.DataFrame(_beside_peers(group))
        shown = rows.drop(columns="shape", errors="ignore").round(2)
        print(f"\n{group}\n{shown.to_string(index=False)}", flush=True)
        settings = {"rounds": harness.ROUNDS, "threads": torch.get_num_threads()}
        peers = ["jax", "blackjax", "torchebm", "pyepo", "scipy"]
        records.write(
            Path(folder), f"speed_{group}", rows, settings, time.perf_counter() - start, peers
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
