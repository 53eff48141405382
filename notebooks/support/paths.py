"""Training and scoring the pedestrian forecasters."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Generator, Tensor, nn

import spenlib as sl
from notebooks.support.forecaster import Forecaster, ade_and_fde, constant_velocity, predictor
from spenlib.checks import check_device
from spenlib.datasets import Tracks, forking_paths, load_eth_ucy
from spenlib.estimators.soap import Soap
from spenlib.experiments.sweeps import Row
from spenlib.randomness import normal, seeded, uniform

# All of these were chosen on validation frames and on the two recordings that are never tested.
BATCH, RATE, DECAY = 256, 7e-3, 0.2
PACES = (1, -1, 1.5, -1.5)
# A track is rescaled by up to this much in the logarithm.
RESCALING = 0.35
# The share of tracks that get noise, and its largest standard deviation in metres.
ROUGHENED, ROUGHNESS = 0.3, 0.05
# A tracker's error in each coordinate of an observed position, in metres.
TRACKER = 0.01
NOISY = "SPEN, trained with noise"
Predict = Callable[..., Tensor]


def load(scene: str, folder: str | None = None) -> tuple[Tracks, ...]:
    """Return training, validation and test tracks of an ETH/UCY scene, or generated "forks"."""
    if scene != "forks":
        return load_eth_ucy(scene, folder or None, paces=PACES)
    generator = seeded(0)
    return tuple(forking_paths(count, generator=generator) for count in (8000, 1000, 2000))


def tracked(tracks: Tracks, generator: Generator, share: float = 1.0) -> Tracks:
    """Add a tracker's error to the observed positions in a share of the tracks."""
    size = TRACKER * (uniform((len(tracks.past), 1, 1), tracks.past, generator) < share)
    past, others = (normal(one.shape, one, generator) for one in (tracks.past, tracks.neighbours))
    return tracks._replace(
        past=tracks.past + size * past, neighbours=tracks.neighbours + size[:, None] * others
    )


def _batches(tracks: Tracks, generator: Generator, noisy: bool) -> Iterator[tuple[Tensor, ...]]:
    """Draw tracks, favouring small recordings, then rescale, mirror and sometimes roughen them."""
    recording = tracks.recording.cpu()
    weights = recording.bincount()[recording].double().rsqrt()
    while True:
        drawn = torch.multinomial(weights, 100 * BATCH, True, generator=generator)
        for rows in drawn.to(tracks.past.device).split(BATCH):
            past, future, neighbours, present = (part.index_select(0, rows) for part in tracks[:4])
            size, mirror, roughness, rough = uniform((4, BATCH, 1, 1), past, generator)
            signs = torch.cat([torch.ones_like(mirror), 1 - 2 * mirror.round()], -1)
            factor = (RESCALING * (2 * size - 1)).exp() * signs
            noise = ROUGHNESS * roughness * (rough < ROUGHENED)
            past, future = (
                part * factor + noise * normal(part.shape, part, generator)
                for part in (past, future)
            )
            batch = Tracks(past, future, neighbours * factor[:, None], present, rows)
            yield (tracked(batch, generator, 0.5) if noisy else batch)[:4]


class _DecayingSoap(Soap):
    """SOAP with AdamW's weight decay, without which the scenes with least data are overfitted."""

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            weight.data.mul_(1 - DECAY * group["lr"])
        super().step()


def train(
    model: Forecaster,
    tracks: Tracks,
    validation: Tracks,
    steps: int,
    generator: Generator,
    noisy: bool = False,
) -> None:
    """Train the linear layers with SOAP and the rest with Adam, and keep the best checkpoint.

    If `noisy`, half of the training and validation tracks have a tracker's error.
    """
    validation = tracked(validation, seeded(0), 0.5) if noisy else validation
    matrices = [part.weight for part in model.modules() if isinstance(part, nn.Linear)]
    rest = [one for one in model.parameters() if all(one is not other for other in matrices)]
    sl.train(
        model,
        _batches(tracks, generator, noisy),
        steps=steps,
        optimizers=[_DecayingSoap(matrices, RATE), torch.optim.Adam(rest, RATE, fused=True)],
        validation=validation[:4],
        validate_every=max(steps // 8, 1),
        generator=generator,
        progress=False,
    )


@torch.no_grad()
def least_errors(predict: Predict, tracks: Tracks) -> Tensor:
    """Return each walker's minADE and minFDE in metres, (N, 2). Each takes its own minimum."""
    generator, least = seeded(0), []
    for past, future, *others in zip(*(part.split(2048) for part in tracks[:4]), strict=True):
        offsets = predict(past, *others, generator=generator) - future[:, None]
        least.append(ade_and_fde(offsets.mT).amin(-1))
    return torch.cat(least)


def trial(
    method: str, scene: str, folder: str | None, steps: int, seed: int, device: str = "cpu"
) -> Row:
    """Train one method with `scene` left out, and score it there."""
    generator, where = seeded(seed), check_device(device)
    tracks, validation, test = (
        Tracks(*(part.to(where) for part in split)) for split in load(scene, folder)
    )
    predict: Predict = constant_velocity
    if method != "constant velocity":
        noisy = method == NOISY
        predict = model = Forecaster(predictor("SPEN" if noisy else method, generator)).to(where)
        train(model, tracks, validation, steps, generator, noisy)
    # The 90th percentile of a step's length, which those who stand still hardly affect.
    stride = test.past.diff(dim=1).norm(dim=-1).quantile(0.9)
    # A track is interpolated if its last two observed steps agree within a millimetre.
    straight = test.past[:, -3:].diff(n=2, dim=1)[:, 0].norm(dim=-1) < 1e-3
    row = {"tracks": len(test.past), "stride": stride, "interpolated": straight.float().mean()}
    for prefix, split in {"": test, "noisy_": tracked(test, seeded(0))}.items():
        row[f"{prefix}minADE"], row[f"{prefix}minFDE"] = least_errors(predict, split).mean(0)
    return row
