"""The book's colour-blind-safe style, its error bars and its reference lines."""

from collections.abc import Mapping

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from notebooks.support.records import half_width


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


def floor_lines(panel: Axes, floors: Mapping[str, float]) -> None:
    """Mark the two floors on a horizontal cost axis."""
    for name, style in [("best points", "-"), ("independent draws", "--")]:
        panel.axvline(floors[name], c="0.35", ls=style, lw=1, label=f"floor: {name}")
