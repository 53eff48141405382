"""Every figure in the README's column of results is what the records say."""

import re

import pandas as pd
import pytest

from notebooks.support.parameters import ROOT
from notebooks.support.records import RECORDED

SECTION = (ROOT / "README.md").read_text("utf-8").partition("## Results")[2].partition("##")[0]
ROWS = [line.split("|")[1:-1] for line in SECTION.splitlines() if line.startswith("|")][2:]


def rows(name, query):
    return pd.read_csv(RECORDED / f"{name}.csv").query(query)


def span(group, interface):
    """Return the worst and the best ratio, each to the fastest peer at its shape."""
    ratios = rows(f"speed_{group}", f"interface == '{interface}'").groupby("case").ratio.min()
    return f"{ratios.min():.1f} to {ratios.max():.1f} times"


def expected():
    floors = rows("floors", "k == 8").iloc[0]
    paper = rows("table1", "method == 'E2E' and energy == 'MLP'").cost
    learned = rows("reaching_the_floor", "k == 8 and starts == 'learned' and method == 'E2E'")
    sorter = rows("sorting", "protocol == 'ours' and d == 100 and method == 'σ = 1'")
    mnist, fashion = rows("knn", "steps == 3000").accuracy, rows("knn_long", "k > 0").accuracy
    short = rows("knn", "steps == 1000 and k == 5").groupby("method").accuracy.mean()
    unseen = rows("puzzles", "unseen >= 0").groupby(["method", "way"]).unseen.mean()
    regret = rows("decisions", "task == 'standard'").groupby("method").regret.mean()
    walkers = rows("pedestrians", "method == 'SPEN' and scene != 'forks'")
    inverse = rows("inverse", "rows > 0").set_index(["method", "task", "seed"]).sort_index()
    ours, heads = inverse.loc["InverseRegressor"], inverse.loc["K heads"]
    rival = inverse.loc["Neural Adjoint, nearest rows"]
    valid = ours.valid.groupby("task").mean()
    ratio = (ours.oracle / heads.oracle).groupby("task").mean()
    return [
        [f"{paper.mean():.5f}", f"{floors['independent draws']:.5f}"],
        [
            f"{learned[learned.predictor == 'descent'].cost.mean():.5f}",
            f"{floors['best points']:.5f}",
        ],
        [f"{unseen['Energy', 'search']:.1f}%", f"{unseen['Autoregressive', 'beam of 128']:.1f}%"],
        [f"{sorter.sorted.mean():.1f}%", f"{rows('sinkhorn', 'd == 100').sorted.mean():.0f}%"],
        [
            f"{mnist.mean():.1f}% / {fashion.mean():.1f}%",
            f"{rows('knn_rival', 'k > 0').accuracy.mean():.1f}% on Fashion-MNIST at the same "
            "budget. In shorter MNIST runs the two tie, at "
            f"{short['direct, learned σ']:.2f}% and {short['NeuralSort']:.2f}%",
        ],
        [f"{regret.filter(like='default').item():.2f}%", f"{regret[['SPO+', 'PFYL']].min():.2f}%"],
        [
            f"{walkers[f'{kind}minADE'].mean():.3f} m / {walkers[f'{kind}minFDE'].mean():.3f} m"
            for kind in ("", "noisy_")
        ],
        [
            f"{valid.min():.2f}% of 8 answers valid, at {ratio.max():.2f}",
            f"{rival.valid.groupby('task').mean().min():.2f}% valid at "
            f"{(rival.oracle / heads.oracle).groupby('task').mean().max():.2f}",
        ],
        [span("end_to_end", side) for side in ("compiled", "eager")],
        [span("hmc", side) for side in ("compiled", "eager")],
    ]


@pytest.mark.parametrize(("row", "figures"), list(zip(ROWS, expected(), strict=True)))
def test_a_headline_is_that_of_its_record(row, figures):
    for cell, figure in zip(row[1:], figures, strict=True):
        assert re.search(rf"(?<![\d.]){re.escape(figure)}(?!\d)", cell)
