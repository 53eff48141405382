"""Recorded results: one row a run in a CSV file, and beside it how the rows were made."""

import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import torch
from scipy import stats

from notebooks.support.parameters import ROOT
from spenlib.files import write_atomically

RECORDED = ROOT / "book" / "results"


def _commit() -> str:
    try:
        command = ["git", "--git-dir=.git", "describe", "--always", "--dirty", "--abbrev=12"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""


def write(
    folder: Path,
    name: str,
    rows: pd.DataFrame,
    parameters: Mapping[str, Any],
    seconds: float,
    packages: Sequence[str] = (),
) -> None:
    """Write NAME.csv and NAME.json. Data folders, which belong to one machine, are left out."""
    packages = ["spenlib", "torch", "numpy", "numba", "scikit-learn", *packages]
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    provenance = {
        "commit": _commit(),
        "parameters": {key: value for key, value in parameters.items() if key != "folder"},
        "versions": {"python": platform.python_version()}
        | {package: importlib.metadata.version(package) for package in packages},
        "hardware": f"{processor} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB",
        "wall_seconds": round(seconds),
    }
    folder.mkdir(parents=True, exist_ok=True)
    table = rows.drop(columns="folder", errors="ignore")
    text = table.to_csv(index=False, float_format="%.6g", lineterminator="\n")
    write_atomically(folder / f"{name}.csv", text.encode())
    text = json.dumps(provenance, indent=2, ensure_ascii=False) + "\n"
    write_atomically(folder / f"{name}.json", text.encode())


def half_width(values: pd.Series) -> float:
    """Return half the width of the 95% Student interval for the mean."""
    return float(stats.t.ppf(0.975, values.count() - 1) * values.sem())


def interval(values: pd.Series, digits: int) -> str:
    """Format a mean with its 95% interval, or alone if there is one value."""
    mean = f"{values.mean():.{digits}f}"
    return mean if values.count() < 2 else f"{mean} ± {half_width(values):.{digits}f}"


def summary(
    rows: pd.DataFrame, value: str, index: Any, columns: Any = None, digits: int = 2
) -> pd.DataFrame:
    """Tabulate the mean of `value` and its 95% interval, in the order that the rows come."""
    table = rows.pivot_table(
        value, index, columns, aggfunc=lambda values: interval(values, digits), sort=False
    )
    return table.fillna("–")


def by_seed(rows: pd.DataFrame, value: str, columns: Any) -> pd.DataFrame:
    """Tabulate `value` with a row for each seed, so that columns can be compared in pairs."""
    return rows.pivot_table(value, "seed", columns, sort=False)


def positive(values: pd.Series) -> bool:
    """Say whether the whole 95% interval for the mean lies above zero."""
    return bool(values.mean() > half_width(values))
