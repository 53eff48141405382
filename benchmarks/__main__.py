"""Run groups of benchmarks and record them: `python -m benchmarks FOLDER [GROUP ...]`."""

import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from benchmarks import (
    alarms,
    cold,
    end_to_end,
    harness,
    hmc,
    k_best,
    mixing,
    paths,
    routes,
    scaling,
    search,
    shortcuts,
    structures,
    taggers,
)
from notebooks.support import records
from notebooks.support.parameters import unknown

# The shapes called "other" were never profiled. They check the ratios.
CASES: dict[str, tuple[Callable[..., harness.Case], str, dict[str, tuple[Any, ...]]]] = {
    "end_to_end": (
        end_to_end.case,
        "{}, batch {}, K {}, width {}, {} steps, {} targets",
        {
            "Table 1": ("softplus", 32, 8, 32, 10, 25, 1000),
            "Table 1, GMM": ("gmm", 32, 8, 0, 10, 25, 2000),
            "large": ("softplus", 512, 8, 64, 10, 25, 30),
            "one target": ("softplus", 32, 8, 32, 10, 1, 500),
            "K 6": ("softplus", 40, 6, 32, 10, 20, 1000),
            "K 6, GMM": ("gmm", 160, 6, 0, 10, 20, 1000),
            "other small": ("softplus", 24, 12, 48, 8, 15, 400),
            "other large": ("softplus", 300, 16, 96, 6, 10, 20),
            "other GMM": ("gmm", 200, 6, 0, 7, 12, 500),
        },
    ),
    "hmc": (
        hmc.case,
        "{}, {} × {} chains, width {}",
        {
            "small": ("relu", 32, 8, 32),
            "large": ("relu", 128, 25, 64),
            "small, GMM": ("gmm", 32, 8, 0),
            "large, GMM": ("gmm", 128, 25, 0),
            "other small": ("relu", 20, 10, 48),
            "other large": ("relu", 200, 12, 96),
            "other GMM": ("gmm", 60, 15, 0),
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
    "paths": (
        paths.case,
        "{0} × {0} grid, batch {1}, {2} samples",
        {
            "small": (5, 32, 10),
            "large": (20, 32, 10),
            "small, one sample": (5, 32, 1),
            "large, one sample": (20, 32, 1),
            "other small": (7, 100, 3),
            "other large": (30, 16, 2),
        },
    ),
    "routes": (
        routes.case,
        "{}, {} trips, batch {}",
        {
            "random": ("grid", "random", 32),
            "corners": ("grid", "corner-to-corner", 32),
            "one trip": ("grid", "corner-to-corner", 1),
            "other": ("triangles", "random", 20),
        },
    ),
    "log_partition": (
        taggers.case,
        "batch {}, length {}, {} classes",
        {
            "small": (8, 10, 4),
            "long": (3, 100, 5),
            "entities": (32, 40, 9),
            "many classes": (16, 25, 45),
            "other small": (12, 20, 6),
            "other large": (64, 60, 13),
        },
    ),
    "search": (
        search.case,
        "{} Sudokus, {} starts, {} steps",
        {"default": (2, 128, 200), "other": (4, 32, 300)},
    ),
    "k_best_chains": (
        k_best.chains,
        "batch {}, length {}, {} classes, K {}",
        {"small": (8, 10, 4, 4), "large": (16, 30, 10, 8), "other": (3, 100, 5, 12)},
    ),
    "k_best_matchings": (
        k_best.matchings,
        "batch {}, d = {}, K {}",
        {"small": (8, 6, 4), "large": (8, 50, 20), "other": (2, 120, 7)},
    ),
}
# Groups that time one side, or that count.
STUDIES: dict[str, Callable[[], Iterable[Mapping[str, object]]]] = {
    "top_k": structures.neighbour_runs,
    "mixing": mixing.rows,
    "alarms": alarms.rows,
    "cold": cold.rows,
    "shortcuts": shortcuts.rows,
    "predict": scaling.prediction,
    "threads": scaling.beside_a_busy_process,
    "scaling": lambda: [*scaling.growth(), *scaling.estimator()],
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
    known = [*CASES, *STUDIES]
    for group in set(groups) - set(known):
        sys.exit(f"error: {unknown('group', group, known)}")
    # An untrained network is no density, so its chains cannot agree. They still do the work.
    warnings.filterwarnings("ignore", ".*are unreliable")
    for group in groups or known:
        start = time.perf_counter()
        rows = pd.DataFrame(STUDIES[group]() if group in STUDIES else _beside_peers(group))
        shown = rows.drop(columns="shape", errors="ignore").round(2)
        print(f"\n{group}\n{shown.to_string(index=False)}", flush=True)
        settings = {"rounds": harness.ROUNDS, "threads": torch.get_num_threads()}
        peers = ["jax", "blackjax", "torchebm", "pyepo", "scipy", "ortools", "torch-struct"]
        records.write(
            Path(folder), f"speed_{group}", rows, settings, time.perf_counter() - start, peers
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
