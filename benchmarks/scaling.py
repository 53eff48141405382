"""How time and memory grow, and what a busy machine costs."""

import functools
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import threadpoolctl
import torch

import spenlib as sl
from benchmarks.harness import Run, Work, alternate, peak_megabytes, seconds
from notebooks.support import tables
from spenlib.experiments import clusters
from spenlib.randomness import seeded

Row = dict[str, object]
USUAL = {"batch": 512, "k": 8, "steps": 10}


def _training(model: torch.nn.Module, data: Any, batch: int, steps: int) -> Run:
    options: Any = {"batch_size": batch, "learning_rate": 1e-6, "progress": False}
    return Run(lambda count: sl.train(model, data, steps=count, **options), steps)


def _spen(targets: int, batch: int, k: int, steps: int) -> Work:
    """Return training on so many targets an input or, with none, prediction."""
    g = seeded(0)
    energy = sl.HyperEnergy(5, 2, 64, region=sl.Box(), generator=g)
    model = sl.RandomizedSPEN(energy, sl.UniformStarts(k, 2), sl.GradientDescent(steps)).eval()
    x, y = clusters.MIXTURE.sample(batch, max(targets, 1), generator=g)
    return _training(model, (x, y), batch, 4) if targets else lambda: model(x)


def _likelihood(rows: int) -> Work:
    x, y = clusters.MIXTURE.sample(rows, 1, generator=seeded(0))
    learner = sl.StochasticMLE(sl.GMMEnergy(5, 2), torch.rand(rows, 8, 2), domain=sl.Box())
    return _training(learner, (x, y, torch.arange(rows)), 32, 200)


def growth() -> Iterator[Row]:
    """Yield costs at the usual size, and with each factor much larger."""
    sizes = {"usual": USUAL} | {f"10 × {key}": USUAL | {key: 10 * USUAL[key]} for key in USUAL}
    works = {"step, one target": 1, "step, 25 targets": 25, "prediction": 0}
    groups = {name: functools.partial(_spen, targets) for name, targets in works.items()}
    makers: dict[str, dict[str, Any]] = {
        name: {label: functools.partial(make, **size) for label, size in sizes.items()}
        for name, make in groups.items()
    }
    makers["step of stochastic MLE"] = {
        f"{rows:,} rows": functools.partial(_likelihood, rows) for rows in (2000, 2_000_000)
    }
    for name, group in makers.items():
        sides = {label: make() for label, make in group.items()}
        for label, times in alternate(sides).items():
            memory = peak_megabytes(sides[label])
            yield {"work": name, "size": label, "seconds": np.median(times), "megabytes": memory}


def beside_a_busy_process() -> Iterator[Row]:
    """Yield the time of small fits while another process runs, by default and on one thread."""
    X, y = tables.arm(2000)
    energy, start = sl.GMMEnergy(5, 2), torch.rand(32, 8, 2)
    works: dict[str, Work] = {
        "end-to-end fit": lambda: clusters.fit("E2E", steps=300),
        "stochastic MLE fit": lambda: clusters.fit("SMLE", steps=60),
        "sample_hmc": lambda: sl.sample_hmc(energy, torch.zeros(32, 5), start, generator=seeded(0)),
        "SetRegressor.fit": lambda: sl.SetRegressor(max_steps=400, random_state=0).fit(X, y),
    }

    def on_one_thread(work: Work) -> None:
        threads = torch.get_num_threads()
        with threadpoolctl.threadpool_limits(1):
            torch.set_num_threads(1)
            work()
        torch.set_num_threads(threads)

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            for name, work in works.items():
                times = alternate({"default": work, "one": functools.partial(on_one_thread, work)})
                default, one = (float(np.median(side)) for side in times.values())
                yield {
                    "work": name,
                    "default_s": default,
                    "one_thread_s": one,
                    "ratio": default / one,
                }
        finally:
            busy.kill()


def estimator() -> Iterator[Row]:
    """Yield the time of SetRegressor's fit at its defaults."""
    model = sl.SetRegressor(random_state=0)
    for rows in (10_000, 100_000):
        X, y = tables.arm(rows)
        took = seconds(lambda: model.fit(X, y))  # noqa: B023
        yield {"work": "SetRegressor.fit", "size": f"{rows:,} rows", "seconds": took}


def prediction() -> Iterator[Row]:
    """Yield SetRegressor's costs on a million rows. Memory excludes the input and the output."""
    # The default width for a large table. A longer fit would not change the work.
    model = sl.SetRegressor(width=64, max_steps=200, random_state=0).fit(*tables.arm(2000))
    X, _ = tables.arm(1_000_000)
    for method in (model.predict, model.predict_radius):
        work, output = functools.partial(method, X), method(X[:1000]).nbytes * 1000 / 2**20
        yield {
            "work": method.__name__,
            "seconds": np.median([seconds(work) for _ in range(3)]),
            "megabytes": peak_megabytes(work) - output,
        }
