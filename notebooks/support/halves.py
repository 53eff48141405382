"""Completing images: K lower halves from the upper half, by a SPEN or by K heads."""

import time
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import spenlib as sl
from spenlib import plots
from spenlib.experiments.sweeps import Row
from spenlib.randomness import seeded

K = 8
SPEN, HEADS, BOX = "SPEN", "K heads", "SPEN, no local term or axes"
Pair = tuple[Tensor, Tensor]


def splits(name: str, folder: str, device: str = "cpu") -> list[Pair]:
    """Return upper and lower halves for training, validation and testing."""
    if name == "digits":
        parts = sl.datasets.load_digits()
    else:
        load = sl.datasets.load_mnist if name == "MNIST" else sl.datasets.load_fashion_mnist
        parts = load(Path(folder).expanduser() / name.lower() if folder else None)
    halves = (images.to(device).view(len(images), 2, -1).unbind(1) for images, _ in parts)
    return [(upper, lower) for upper, lower in halves]


def fit(method: str, data: Pair, width: int, seed: int, descent: int = 10, **options: Any) -> Any:
    """Train a method. The SPEN is the README's, and BOX is that as the paper has it."""
    g, dim = seeded(seed), data[1].shape[1]
    model: torch.nn.Module
    if method == HEADS:
        model = sl.KHeads(dim, dim, K, width, generator=g)
    elif method == SPEN:
        energy = sl.HyperEnergy(dim, dim, width, generator=g)
        model = sl.RandomizedSPEN(energy, sl.StratifiedStarts(K, dim), sl.GradientDescent(descent))
    else:
        plain = sl.MLPEnergy(dim, dim, width, local=0, region=sl.Box(), generator=g)
        model = sl.RandomizedSPEN(plain, sl.StratifiedStarts(K, dim))
    sl.train(model.to(data[0].device), data, generator=g, progress=False, **options)
    return model


def _cost(model: Any, data: Pair) -> float:
    batches = zip(*(part.split(100) for part in data), strict=True)
    g = seeded(0)
    total = sum(len(x) * sl.oracle_cost(model(x, generator=g), y).item() for x, y in batches)
    return total / len(data[0])


def trial(
    images: str,
    method: str,
    width: int,
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
    descent: int = 10,
    tuning: bool = False,
    folder: str = "",
    device: str = "cpu",
) -> Row:
    """Return Oracle-K costs on the test images or, when `tuning`, on the validation images."""
    train, validation, test = splits(images, folder, device)
    start = time.process_time()
    options = {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate}
    model = fit(method, train, width, seed, descent, **options)
    row = {"train_seconds": time.process_time() - start}
    if tuning:
        return row | {"validation": _cost(model, validation)}
    row["mean_image"] = sl.squared_distance(train[1].mean(0), test[1]).mean().item()
    start = time.process_time()
    row["cost"] = _cost(model, test)
    row["milliseconds"] = 1e3 * (time.process_time() - start) / len(test[0])
    if method == HEADS:
        return row | {"dead": int((sl.win_shares(model(test[0]), test[1]) == 0).sum())}
    starts = sl.StratifiedStarts(64, train[1].shape[1])
    wider = sl.RandomizedSPEN(model.energy, starts, model.optimizer).to(device).eval()
    return row | ({"cost_64": _cost(wider, test)} if method == SPEN else {})


def draw(path: Path, folder: str) -> None:
    """Save a picture of the default SPEN's completions of the first test images of both sets."""
    rows = []
    for name in ("MNIST", "Fashion-MNIST"):
        train, _, test = splits(name, folder)
        x, y = (part[:3] for part in test)
        lower = fit(SPEN, train, 32, 0)(x, generator=seeded(0))
        closest = sl.squared_distance(lower, y[:, None]).argmin(1, keepdim=True)
        lower = torch.cat([y[:, None], lower], 1)
        images = torch.cat([x[:, None].expand_as(lower), lower], -1)
        rows.append((images.view(3, 1 + K, 28, 28), torch.arange(1 + K) == 1 + closest))
    images, boxed = (torch.cat(part) for part in zip(*rows, strict=True))
    plots.image_rows(images, ["truth", *map(str, range(1, 1 + K))], boxed)
    plt.savefig(path, dpi=100)
    plt.close()
