"""The book's figures, in one colour-blind-safe style. Needs the `book` extra."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from matplotlib.axes import Axes
from torch import Tensor

from spenlib.continuous.spen import RandomizedSPEN
from spenlib.experiments.clusters import square
from spenlib.experiments.records import half_width
from spenlib.randomness import seeded


def use_style() -> None:
    """Set the style of every later figure and table."""
    settings = {
        "figure.figsize": (7, 3.4),
        "figure.dpi": 110,
        "figure.constrained_layout.use": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "image.cmap": "viridis",
    }
    sns.set_theme("paper", "ticks", "colorblind", "DejaVu Sans", font_scale=1.1, rc=settings)
    pd.set_option("display.max_colwidth", None, "display.width", 200, "display.max_columns", None)


def interval95(values: pd.Series) -> tuple[float, float]:
    """The error bar of every figure: the 95% Student interval for the mean."""
    values = pd.Series(values)
    return values.mean() - half_width(values), values.mean() + half_width(values)


@torch.no_grad()
def energy_panels(
    models: Mapping[str, RandomizedSPEN], x: Tensor, y: Tensor, *, trajectories: bool = False
) -> None:
    """Draw energies on the unit square: a row for each model and a column for each input."""
    size = (2 * len(x) + 0.8, 2 * len(models) + 0.3)
    figure, axes = plt.subplots(len(models), len(x), figsize=size, sharex=True, sharey=True)
    for row, (name, model) in zip(np.reshape(axes, (-1, len(x))), models.items(), strict=True):
        energies = model.energy(x, square(100, x.device).expand(len(x), -1, -1)).cpu()
        energies = energies - energies.amin(1, keepdim=True)
        paths = model(x, generator=seeded(1), trajectory=True).cpu()
        # The colours stop short of the steep corners, so that the basins show.
        top = float(energies.quantile(0.5))
        for column, panel in enumerate(row):
            image = panel.imshow(
                energies[column].view(100, 100), origin="lower", extent=(0, 1, 0, 1), vmax=top
            )
            panel.scatter(*y[column].T.cpu(), s=12, c="red", edgecolors="white", linewidths=0.4)
            if trajectories:
                path = paths[:, column]
                panel.plot(path[..., 0], path[..., 1], c="white", lw=1.9, alpha=0.6)
                panel.plot(path[..., 0], path[..., 1], c="black", lw=1)
                panel.scatter(*path[-1].T, s=22, c="black", edgecolors="white", zorder=3)
            panel.set(xlim=(0, 1), ylim=(0, 1), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
            panel.set(xlabel="$y_1$", ylabel=f"{name}\n$y_2$")
            panel.set_title(f"input {column + 1}" if panel.get_subplotspec().is_first_row() else "")
            panel.label_outer()
        figure.colorbar(image, ax=row, label="energy above minimum", extend="max", pad=0.02)


def floor_lines(panel: Axes, floors: Mapping[str, float]) -> None:
    """Mark the two floors on a horizontal cost axis."""
    for name, style in [("best points", "-"), ("independent draws", "--")]:
        panel.axvline(floors[name], c="0.35", ls=style, lw=1, label=f"floor: {name}")


def image_rows(images: Tensor, titles: Sequence[str], boxed: Tensor | None = None) -> None:
    """Draw images (rows, columns, H, W) under column titles, framing those marked in `boxed`."""
    rows, columns = images.shape[:2]
    _, axes = plt.subplots(rows, columns, figsize=(0.8 * columns, 0.8 * rows + 0.4), squeeze=False)
    for (row, column), panel in np.ndenumerate(axes):
        panel.imshow(images[row, column].cpu(), cmap="gray_r", vmin=0, vmax=1)
        panel.set(xticks=[], yticks=[])
        panel.set_title(titles[column] if row == 0 else "", fontsize=8)
        marked = boxed is not None and bool(boxed[row, column])
        for spine in panel.spines.values():
            spine.set(
                visible=True, color="C3" if marked else "0.8", linewidth=2.5 if marked else 0.6
            )
