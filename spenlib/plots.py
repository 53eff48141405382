"""Pictures of energies, of predicted sets and of images. Drawing needs the `plot` extra."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from spenlib.descent.spen import RandomizedSPEN
from spenlib.randomness import seeded

_CELLS = 100  # along each side of a panel, which is about 200 pixels wide
# In inches: a panel, and the room for labels beside and under it. A phone can show two panels.
_PANEL, _BESIDE, _UNDER = 2.0, 1.35, 0.9


def _subplots(rows: int, columns: int, **options: Any) -> tuple[Any, np.ndarray]:
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "spenlib.plots needs matplotlib, which is in the `plot` extra: "
            'run `pip install ".[plot]"` in a clone, or `pip install matplotlib`'
        ) from error
    return plt.subplots(rows, columns, squeeze=False, layout="constrained", **options)


@torch.no_grad()
def energy_panels(
    models: Mapping[str, RandomizedSPEN],
    x: Tensor,
    y: Tensor,
    *,
    trajectories: bool = False,
    extent: tuple[float, float, float, float] | None = None,
) -> None:
    """Draw energies of two outputs: a row for each model and a column for each input.

    Each panel's energies are measured from its least.

    Args:
        models: The models, by name.
        x: A few inputs, (B, ...).
        y: Their targets, (B, 2) or (B, M, 2).
        trajectories: Whether to draw each descent from its start.
        extent: The left, right, bottom and top. By default it holds the targets and descents.
    """
    if y.ndim not in (2, 3) or y.shape[-1] != 2 or len(y) != len(x):
        raise ValueError(f"y must have shape ({len(x)}, 2) or ({len(x)}, M, 2), got {(*y.shape,)}")
    size = (_PANEL * len(x) + _BESIDE, _PANEL * len(models) + _UNDER)
    figure, axes = _subplots(len(models), len(x), figsize=size, sharex=True, sharey=True)
    targets = y.cpu().double().view(len(y), -1, 2)
    descents = [m(x, generator=seeded(1), trajectory=True).cpu().double() for m in models.values()]
    if extent is None:
        points = torch.cat([part.reshape(-1, 2) for part in (targets, *descents)])
        extent = tuple(torch.stack(points.aminmax(dim=0), 1).flatten().tolist())
    low, high = torch.tensor(extent, dtype=torch.float64).view(2, 2).T
    centres = (torch.arange(_CELLS) + 0.5) / _CELLS
    cells = (low + (high - low) * torch.cartesian_prod(centres, centres).flip(1)).to(y)
    for row, (name, model), paths in zip(axes, models.items(), descents, strict=True):
        features = x if model.encoder is None else model.encoder(x)
        energies = model.energy(features, cells.expand(len(x), -1, -1)).cpu().double()
        energies = (energies - energies.amin(1, keepdim=True)).view(-1, _CELLS, _CELLS)
        # The colours stop short of the steep corners, so that the basins show.
        top = float(energies.quantile(0.5))
        for column, panel in enumerate(row):
            image = panel.imshow(energies[column].numpy(), origin="lower", extent=extent, vmax=top)
            panel.scatter(*targets[column].T, s=9, c="red", linewidths=0, label="targets")
            if trajectories:
                path = paths[:, column]
                panel.plot(path[..., 0], path[..., 1], c="white", lw=1.7, alpha=0.7)
                panel.plot(path[..., 0], path[..., 1], c="black", lw=0.8)[0].set(label="descents")
                ends = {"s": 26, "c": "white", "edgecolors": "black", "label": "predictions"}
                panel.scatter(*path[-1].T, **ends, linewidths=0.8, zorder=3)
            panel.set(xlim=extent[:2], ylim=extent[2:], aspect="auto", box_aspect=1)
            panel.locator_params(nbins=2)
            panel.set(xlabel="$y_1$", ylabel=f"{name}\n$y_2$")
            panel.set_title(f"input {column + 1}" if panel.get_subplotspec().is_first_row() else "")
            panel.label_outer()
        figure.colorbar(image, ax=row, label="energy", extend="max", pad=0.02, shrink=0.9)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3)


def prediction_sets(
    x: ArrayLike,
    y: ArrayLike,
    predictions: ArrayLike,
    chances: ArrayLike | None = None,
    radii: ArrayLike | None = None,
    *,
    ax: Any = None,
) -> Any:
    """Draw targets and their sets of predictions against one input, and return the axes.

    For several targets, draw one at a time: ``y[:, 0]`` and ``predictions[..., 0]``.

    Args:
        x: What to put on the horizontal axis, such as one column of the inputs, (N,) or (N, 1).
        y: The targets, (N,) or (N, 1).
        predictions: As from ``predict``, (N, K) or (N, K, 1).
        chances: As from ``predict_proba``, (N, K). They colour the predictions.
        radii: As from ``predict_radius``, (N, K). Each is drawn as a bar about its prediction.
        ax: The Matplotlib axes to draw on. By default, those of a new figure.
    """
    across = _numbers("x", x, ("N",))
    targets, points = (
        _numbers("y", y, across.shape),
        _numbers("predictions", predictions, (len(across), "K")),
    )
    colours, half_width = (
        None if values is None else _numbers(name, values, points.shape).ravel()
        for name, values in [("chances", chances), ("radii", radii)]
    )
    ax = _subplots(1, 1)[1][0, 0] if ax is None else ax
    places, points = across.repeat(points.shape[1]), points.ravel()
    if half_width is not None:
        ax.vlines(
            places, points - half_width, points + half_width, "0.85", zorder=0, label="regions"
        )
    ax.scatter(across, targets, s=7, c="C3", marker="x", linewidths=0.6, label="targets")
    shading = {"c": "C0"} if colours is None else {"c": colours, "vmin": 0, "vmax": 1}
    dots = ax.scatter(places, points, s=7, linewidths=0, label="predictions", **shading)
    if colours is not None:
        ax.figure.colorbar(dots, ax=ax, label="chance of being the closest", pad=0.02)
    ax.set(xlabel=getattr(x, "name", None) or "input", ylabel=getattr(y, "name", None) or "target")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, markerscale=2)
    return ax


def _numbers(name: str, values: Any, shape: tuple[int | str, ...]) -> np.ndarray:
    """Return an array of a shape, in which a letter is any length, less a last axis of length 1."""
    array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    found = array.shape[: len(shape)] if array.shape[len(shape) :] == (1,) else array.shape
    if len(found) != len(shape) or any(
        a != b for a, b in zip(found, shape, strict=True) if isinstance(b, int)
    ):
        raise ValueError(
            f"{name} must have shape ({', '.join(map(str, shape))}), got {array.shape}"
        )
    return array.reshape(found)


def image_rows(images: Tensor, titles: Sequence[str], boxed: Tensor | None = None) -> None:
    """Draw images (rows, columns, H, W) under column titles, framing those marked in `boxed`."""
    rows, columns = images.shape[:2]
    _, axes = _subplots(rows, columns, figsize=(0.75 * columns, 0.75 * rows + 0.5))
    for (row, column), panel in np.ndenumerate(axes):
        panel.imshow(images[row, column].float().numpy(force=True), cmap="gray_r", vmin=0, vmax=1)
        panel.set(xticks=[], yticks=[])
        panel.set_title(titles[column] if row == 0 else "")
        marked = boxed is not None and bool(boxed[row, column])
        for spine in panel.spines.values():
            spine.set(
                visible=True, color="C3" if marked else "0.8", linewidth=2.5 if marked else 0.6
            )
