"""How time and memory grow, and what a whole fit costs from a cold start."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np
import torch

import spenlib as sl
from benchmarks.harness import Work, alternate, peak_megabytes, seconds
from notebooks.support import tables
from spenlib.randomness import seeded

Row = dict[str, object]
USUAL = {"batch": 512, "k": 8, "steps": 10}
MATCHING = "import torch, spenlib as sl; sl.Matching().argmax(torch.rand(10, 10, 10))"
FIT = "from {0} import fit; fit({1})"


def _spen(training: bool, batch: int, k: int, steps: int) -> Work:
    g = seeded(0)
    energy = sl.HyperEnergy(5, 2, 64, generator=g)
    model = sl.RandomizedSPEN(energy, sl.UniformStarts(k, 2), sl.GradientDescent(steps)).eval()
    x, y = torch.randn(batch, 5, generator=g), torch.rand(batch, 2, generator=g)
    return (lambda: model.loss(x, y).backward()) if training else (lambda: model(x))


def growth() -> Iterator[Row]:
    """Yield a SPEN's costs at the usual size, and with each factor ten times as large."""
    for name, factors in [("training step", list(USUAL)), ("prediction", ["steps"])]:
        sizes = {"usual": USUAL} | {
            f"10 × {key}": USUAL | {key: 10 * USUAL[key]} for key in factors
        }
        sides = {label: _spen(name == "training step", **size) for label, size in sizes.items()}
        for label, times in alternate(sides).items():
            memory = peak_megabytes(sides[label])
            yield {"work": name, "size": label, "seconds": np.median(times), "megabytes": memory}


def estimator() -> Iterator[Row]:
    """Yield SetRegressor's costs. Memory for prediction excludes the input and the output."""
    model = sl.SetRegressor(random_state=0)
    for rows in (10_000, 100_000):
        X, y = tables.arm(rows)
        took = seconds(lambda: model.fit(X, y))  # noqa: B023
        yield {"work": "SetRegressor.fit", "size": f"{rows:,} rows", "seconds": took}
    X, _ = tables.arm(1_000_000)
    yield {
        "work": "SetRegressor.predict",
        "size": "1,000,000 rows",
        "seconds": seconds(lambda: model.predict(X)),
        "megabytes": peak_megabytes(lambda: model.predict(X)) - model.predict(X).nbytes / 2**20,
    }


def cold_starts() -> Iterator[Row]:
    """Yield the wall time of whole programs, each in a new process."""
    programs = {
        "import torch": "import torch",
        "import spenlib": "import spenlib",
        "one matching, first ever": MATCHING,
        "one matching, later": MATCHING,
        "fit E2E": FIT.format("spenlib.experiments.clusters", "'E2E'"),
        "fit SMLE": FIT.format("spenlib.experiments.clusters", "'SMLE'"),
        "fit a sorter, d = 100": FIT.format("notebooks.support.sorting", "'σ = 1', d=100"),
    }
    with tempfile.TemporaryDirectory() as cache:
        for name, code in programs.items():
            command, environment = (
                [sys.executable, "-c", code],
                os.environ | {"NUMBA_CACHE_DIR": cache},
            )
            took = seconds(lambda: subprocess.run(command, env=environment, check=True))  # noqa: B023
            yield {"work": "new process", "size": name, "seconds": took}
