"""Twenty futures for a pedestrian: the models, their training and their scores.

Positions are complex numbers here, so that one division turns and scales a path into the walker's
own frame.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Generator, Tensor, nn

import spenlib as sl
from spenlib.checks import check_choice, check_device
from spenlib.datasets import Tracks, forking_paths, load_eth_ucy
from spenlib.datasets.pedestrians import OBSERVED, PREDICTED
from spenlib.experiments.sweeps import Row
from spenlib.randomness import normal, perceptron, seeded, uniform

METHODS = (
    "constant velocity",
    "K heads",
    "SPEN, independent starts",
    "SPEN, learned starts",
    "SPEN, starts from x",
)
K, CURVES, WIDTH, SOCIAL, BATCH = 20, 6, 128, 32, 128
# Starts begin within this share of the codes' range.
SPREAD = 0.5
Predict = Callable[..., Tensor]


@functools.cache
def load(scene: str, folder: str | None = None) -> tuple[Tracks, ...]:
    """Return training, validation and test tracks of an ETH/UCY scene, or generated "forks"."""
    if scene != "forks":
        return load_eth_ucy(scene, folder or None)
    generator = seeded(0)
    return tuple(forking_paths(count, generator=generator) for count in (8000, 1000, 2000))


def _complex(points: Tensor) -> Tensor:
    return torch.view_as_complex(points.contiguous())


def constant_velocity(past: Tensor, *others: Tensor, generator: Generator | None = None) -> Tensor:
    """Repeat the last observed step: one future for each walker, (B, 1, 12, 2)."""
    ahead = torch.arange(1, PREDICTED + 1, device=past.device)[:, None]
    return (past[:, -1:] + ahead * (past[:, -1:] - past[:, -2:-1]))[:, None]


def _ade_and_fde(offsets: Tensor) -> Tensor:
    """Map errors (B, K, 2, 12) to their mean and final lengths, (B, 2, K)."""
    lengths = (offsets.square().sum(2) + 1e-10).sqrt()
    return torch.stack([lengths.mean(-1), lengths[..., -1]], 1)


class Forecaster(nn.Module):
    """Predicts departures from constant velocity, as weights on a few smooth curves."""

    def __init__(self, method: str, generator: Generator) -> None:
        super().__init__()
        self.social = perceptron(7, SOCIAL, SOCIAL, generator=generator)
        inputs, dim = 2 * (OBSERVED - 1) + 1 + SOCIAL, 2 * CURVES
        encoder = perceptron(inputs, WIDTH, WIDTH, generator=generator).append(nn.SiLU())
        # The curves start as a ramp, then the principal components of a random walk.
        time, order = torch.arange(1, PREDICTED + 1) / PREDICTED, torch.arange(1, CURVES)[:, None]
        waves = torch.sin((order + 0.5) * torch.pi * time) / (2 * order + 1)
        self.curves = nn.Parameter(torch.cat([time[None], waves]))
        region = sl.Gaussian(0, SPREAD)
        x_dim = WIDTH if method == "SPEN, starts from x" else None
        learned = sl.LearnedStarts(K, dim, region=sl.Gaussian(), x_dim=x_dim, generator=generator)
        learned.points.data.mul_(SPREAD)
        self.predictor: sl.KHeads | sl.RandomizedSPEN
        if method == "K heads":
            self.predictor = sl.KHeads(
                WIDTH, dim, K, [WIDTH], centres=learned.points, encoder=encoder, generator=generator
            )
        else:
            independent = method == "SPEN, independent starts"
            self.predictor = sl.RandomizedSPEN(
                sl.HyperEnergy(WIDTH, dim, region=sl.Gaussian(), sharpness=3, generator=generator),
                sl.UniformStarts(K, dim, region=region) if independent else learned,
                sl.GradientDescent(2 if x_dim else 3, step_size=0.3),
                encoder=encoder,
            )

    def _observe(self, past: Tensor, neighbours: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Return features, and each walker's frame: its heading times a length, (B, 1)."""
        path, others = _complex(past), _complex(neighbours)
        steps = path.diff()
        length = 0.3 + steps[:, -3:].abs().mean(1, keepdim=True)
        frame = torch.polar(length, (path[:, -1:] - path[:, -3:-2]).angle())
        own = torch.cat([steps[:, -1:], 5 * steps.diff()], 1) / frame
        offset = others[..., -1] - path[:, -1:]
        nearness = 1 / (1 + offset.abs())
        moves = [(others[..., -1] - others[..., -1 - lag]) / lag for lag in (1, 4)]
        relative = torch.stack([offset * nearness * length, *moves], -1) / frame[..., None]
        each = self.social(
            torch.cat([torch.view_as_real(relative).flatten(2), nearness[..., None]], 2)
        )
        weights = (nearness * present)[..., None]
        pooled = (each * weights).sum(1) / (0.5 + weights.sum(1))
        return torch.cat([torch.view_as_real(own).flatten(1), length.log(), pooled], 1), frame

    def _departures(self, codes: Tensor) -> Tensor:
        return codes.unflatten(-1, (2, CURVES)) @ (3 * self.curves)

    def forward(
        self,
        past: Tensor,
        neighbours: Tensor,
        present: Tensor,
        *,
        generator: Generator | None = None,
    ) -> Tensor:
        """Return K futures for each walker, (B, K, 12, 2)."""
        features, frame = self._observe(past, neighbours, present)
        departures = _complex(self._departures(self.predictor(features, generator=generator)).mT)
        return constant_velocity(past) + torch.view_as_real(departures * frame[..., None])

    def loss(
        self, past: Tensor, future: Tensor, *others: Tensor, generator: Generator | None = None
    ) -> Tensor:
        """Return minADE plus half of minFDE."""
        features, frame = self._observe(past, *others)
        target = _complex(future - constant_velocity(past)[:, 0]) / frame
        target = torch.view_as_real(target).mT.contiguous()[:, None]

        def errors(codes: Tensor) -> Tensor:
            return _ade_and_fde(self._departures(codes) - target)

        if isinstance(self.predictor, sl.KHeads):
            codes = self.predictor(features)
        else:
            codes = self.predictor.select(
                features, lambda codes: errors(codes).argmin(-1), generator=generator
            )
        ade, fde = (errors(codes).min(-1).values * frame.abs()).mean(0)
        return ade + fde / 2


def _batches(tracks: Tracks, generator: Generator) -> Iterator[tuple[Tensor, ...]]:
    """Draw tracks, favouring small recordings, then rescale, mirror and sometimes roughen them."""
    recording = tracks.recording.cpu()
    weights = recording.bincount()[recording].double().rsqrt()
    while True:
        drawn = torch.multinomial(weights, 100 * BATCH, True, generator=generator)
        for rows in drawn.to(tracks.past.device).split(BATCH):
            past, future, neighbours, present = (part.index_select(0, rows) for part in tracks[:4])
            size, mirror, roughness, rough = uniform((4, BATCH, 1, 1), past, generator)
            factor = (size - 0.5).exp() * torch.cat([mirror**0, 1 - 2 * mirror.round()], -1)
            noise = 0.05 * roughness * (rough < 0.4)
            past, future = (
                part * factor + noise * normal(part.shape, part, generator)
                for part in (past, future)
            )
            yield past, future, neighbours * factor[:, None], present


@torch.no_grad()
def least_errors(predict: Predict, tracks: Tracks) -> Tensor:
    """Return each walker's minADE and minFDE in metres, (N, 2). Each takes its own minimum."""
    generator, least = seeded(0), []
    for past, future, *others in zip(*(part.split(2048) for part in tracks[:4]), strict=True):
        offsets = predict(past, *others, generator=generator) - future[:, None]
        least.append(_ade_and_fde(offsets.mT).amin(-1))
    return torch.cat(least)


def fit(
    method: str,
    scene: str = "forks",
    *,
    folder: str | None = None,
    steps: int = 1000,
    seed: int = 0,
    device: str = "cpu",
) -> tuple[Predict, Tracks]:
    """Train one method with `scene` left out. Returns it and the test tracks."""
    generator, where = seeded(seed), check_device(device)
    train, validation, test = (
        Tracks(*(part.to(where) for part in split)) for split in load(scene, folder)
    )
    if check_choice("method", method, METHODS) == "constant velocity":
        return constant_velocity, test
    model = Forecaster(method, generator).to(where)
    sl.train(
        model,
        _batches(train, generator),
        steps=steps,
        optimizers=[torch.optim.AdamW(model.parameters(), 4e-3, weight_decay=0.1, fused=True)],
        validation=validation[:4],
        validate_every=max(steps // 8, 1),
        generator=generator,
        progress=False,
    )
    return model, test


def trial(**options: Any) -> Row:
    """Train with the options of :func:`fit`, and score on the test scene."""
    least = least_errors(*fit(**options))
    return {"tracks": len(least), "minADE": least[:, 0].mean(), "minFDE": least[:, 1].mean()}
