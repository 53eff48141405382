"""How every chapter tunes: draw candidates, run them, repeat the finalists, and choose."""

from collections.abc import Sequence
from typing import Any

import torch

from notebooks.support.chapter import Chapter
from spenlib.experiments.sweeps import Row, Trial, grid
from spenlib.randomness import seeded, uniform

# The three settings that both of Table 1's methods have.
RANGES = {"learning_rate": (1e-3, 0.3), "step_size": (1e-3, 1.0), "sharpness": (1.0, 16.0)}
KNOBS = list(RANGES)
# Clear of the seeds that the results use, which count from 0.
TUNING_SEED, FINAL_SEEDS = 100, range(101, 104)


def _random_setting(index: int) -> Row:
    units = uniform((len(RANGES),), torch.empty(0), seeded(index)).tolist()
    return {
        name: float(f"{low * (high / low) ** unit:.2g}")
        for (name, (low, high)), unit in zip(RANGES.items(), units, strict=True)
    }


def draw(cells: Sequence[Row], count: int) -> list[Row]:
    """Give every cell the same `count` log-uniform draws of the settings in `RANGES`."""
    settings = [_random_setting(index) for index in range(count)]
    return [cell | {"seed": TUNING_SEED} | setting for cell in cells for setting in settings]


def tune(
    chapter: Chapter,
    name: str,
    trial: Trial,
    candidates: Sequence[Row],
    by: list[str],
    knobs: list[str],
    *,
    value: str = "validation",
    maximise: bool = False,
    finalists: int | None = None,
) -> list[dict[str, Any]]:
    """Return the best `knobs` for each group of candidates, by the mean of `value`.

    Args:
        chapter: The notebook's run.
        name: The rounds are recorded as NAME_tuning and NAME_finalists.
        trial: Runs one candidate.
        candidates: The settings to try. With none, the recorded round is used.
        by: The settings that tell the groups apart.
        knobs: The settings to choose.
        value: The result to compare.
        maximise: Whether more of `value` is better.
        finalists: How many of each group to repeat on fresh seeds before choosing. With 0 the
            recorded repeats are used, and by default there is no second round.
    """

    def leaders(record: str, settings: Sequence[Row], top: int) -> list[dict[str, Any]]:
        rows = chapter.run(record, trial, settings)
        # A run that records chooses from the digits it wrote, as every later reader will.
        if not settings or chapter.output:
            rows = chapter.recorded(record)
        means = rows.groupby(by + knobs, sort=False, as_index=False)[value].mean()
        ranked = means.sort_values(value, ascending=not maximise, kind="stable")
        return ranked.groupby(by).head(top).sort_index()[by + knobs].to_dict("records")

    best = leaders(f"{name}_tuning", candidates, 1 if finalists is None else finalists)
    if finalists is None:
        return best
    shared = {"compile": True} if any(one.get("compile") for one in candidates) else {}
    repeats = [run for leader in best for run in grid(**leader, **shared, seed=FINAL_SEEDS)]
    return leaders(f"{name}_finalists", repeats, 1)
