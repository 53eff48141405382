"""Learning an embedding for k-nearest-neighbour classification, by each method in turn."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

import spenlib as sl
from notebooks.support import tuning
from notebooks.support.chapter import Chapter
from spenlib import datasets
from spenlib.checks import check_choice, check_device
from spenlib.experiments.sweeps import Row, grid
from spenlib.randomness import integers, layer, seeded, uniform

DIRECT = ("direct, σ = 0", "direct, σ = 1", "direct, learned σ")
RELAXED = ("NeuralSort", "stochastic NeuralSort", "RelaxSubSample")
METHODS = (*DIRECT, *RELAXED, "pixels")
QUERIES, EMBEDDING = 100, 64
# The long runs' records. Each method is offered the scale that it first chose, and 8 times that.
LONG = {
    "knn_long": ("direct, σ = 1", [16.0, 128.0]),
    "knn_rival": ("stochastic NeuralSort", [64.0, 512.0]),
}


def load(data: str, folder: str | None = None) -> datasets.ImageSplits:
    """Load "digits", "mnist" or "fashion-mnist"."""
    loaders = {"mnist": datasets.load_mnist, "fashion-mnist": datasets.load_fashion_mnist}
    if check_choice("data", data, ("digits", *loaders)) == "digits":
        return datasets.load_digits()
    return loaders[data](folder or None)


def _network(side: int, width: int, generator: Generator) -> nn.Sequential:
    """Three blocks of 3 x 3 convolution, pooling and normalisation, then two dense layers."""
    layers: list[nn.Module] = []
    for inputs, outputs in [(1, width), (width, 2 * width), (2 * width, 4 * width)]:
        layers += [
            layer(nn.Conv2d, inputs, outputs, 3, padding=1, bias=False, generator=generator),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
        ]
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        layer(nn.Linear, 4 * width * (side // 8) ** 2, 256, bias=False, generator=generator),
        nn.BatchNorm1d(256),
        nn.ReLU(inplace=True),
        layer(nn.Linear, 256, EMBEDDING, generator=generator),
    )


def _augment(images: Tensor, data: str, generator: Generator | None) -> Tensor:
    """Distort digits a little; shift and mirror clothes."""
    if data == "fashion-mnist":
        mirrored = uniform((len(images), 1, 1, 1), images, generator) < 0.5
        top, left = integers(3, 2, generator).tolist()
        padded = functional.pad(images.flip(-1).where(mirrored, images), (1, 1, 1, 1))
        return padded[..., top : top + images.shape[-2], left : left + images.shape[-1]]
    affine = torch.eye(2, 3).to(images) + 0.3 * (
        uniform((len(images), 2, 3), images, generator) - 0.5
    )
    points = functional.affine_grid(affine, list(images.shape), align_corners=False)
    return functional.grid_sample(images, points, align_corners=False)


class NeighbourModel(nn.Module):
    """An embedding, and the loss of the k candidates nearest to each query.

    `scale` is each method's one tuned setting: -epsilon, or the relaxation's temperature.
    """

    def __init__(
        self,
        method: str,
        data: str,
        k: int,
        scale: float,
        width: int,
        bfloat16: bool,
        generator: Generator,
    ) -> None:
        super().__init__()
        self.method, self.data, self.k, self.scale, self.autocast = method, data, k, scale, bfloat16
        self.network = _network(8 if data == "digits" else 28, width, generator)
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        sigmas = dict(zip(DIRECT, [0.0, 1.0, sl.NoiseScale(EMBEDDING)], strict=True))
        self.direct = sl.DirectLoss(sl.TopK(k), sigmas.get(method, 0.0), -scale, 5, growth=1.0)  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> Tensor:
        """Embed images."""
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.autocast):
            return self.network(images).float()

    def loss(self, images: Tensor, labels: Tensor, *, generator: Generator | None = None) -> Tensor:
        """Treat the first half of the batch as queries and the second as their candidates."""
        queries, candidates = self(_augment(images, self.data, generator)).chunk(2)
        lengths = queries.square().sum(1, keepdim=True) + candidates.square().sum(1)
        scores = 2 * queries @ candidates.T - lengths
        costs = (labels[: len(queries), None] != labels[len(queries) :]) / self.k
        if self.method in DIRECT:
            return self.direct(scores, costs, queries.detach(), generator=generator)
        sigma, samples = (0.0, 1) if self.method == "NeuralSort" else (1.0, 5)
        relax = sl.relaxed_subsample if self.method == "RelaxSubSample" else sl.neural_sort
        weights = relax(
            scores,
            self.k,
            temperature=self.scale,
            sigma=sigma,
            samples=samples,
            generator=generator,
        )
        return ((weights.sum(-2) if weights.ndim == 4 else weights) * costs).sum(-1).mean()


@torch.no_grad()
def nearest(embed: Callable[[Tensor], Tensor], known: Tensor, queries: Tensor, k: int) -> Tensor:
    """Return the indices of the k known images nearest to each query, nearest first."""
    known, queries = (torch.cat([embed(b) for b in part.split(200)]) for part in (known, queries))
    half_length = known.square().sum(1) / 2
    return torch.cat([(b @ known.T - half_length).topk(k).indices for b in queries.split(100)])


def accuracy(
    embed: Callable[[Tensor], Tensor], known: list[Tensor], queries: list[Tensor], k: int
) -> float:
    """Return the percentage right by majority vote. The nearer neighbour breaks a tie."""
    votes = functional.one_hot(known[1][nearest(embed, known[0], queries[0], k)])
    weights = 1 + 0.5 ** torch.arange(1, k + 1, device=votes.device)
    return 100 * float(((votes * weights[:, None]).sum(1).argmax(1) == queries[1]).double().mean())


def fit(
    method: str,
    data: str = "digits",
    *,
    folder: str | None = None,
    k: int = 5,
    scale: float = 5.0,
    steps: int = 200,
    width: int = 32,
    bfloat16: bool = False,
    seed: int = 0,
    device: str = "cpu",
) -> tuple[nn.Module, list[list[Tensor]]]:
    """Train an embedding. Returns it, and the training, validation and test data."""
    check_choice("method", method, METHODS)
    generator, where = seeded(seed), check_device(device)
    splits = [[tensor.to(where) for tensor in split] for split in load(data, folder)]
    if method == "pixels":
        return nn.Flatten(), splits
    model = NeighbourModel(method, data, k, scale, width, bfloat16, generator).to(where)
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(model.network.parameters(), 4e-3, weight_decay=0.1, fused=True)
    ]
    if method == "direct, learned σ":
        optimizers.append(torch.optim.SGD(model.direct.parameters(), 6e-4))
    # A checkpoint is judged against part of the training set, which is five times quicker.
    reference = [tensor[:10_000] for tensor in splits[0]]
    sl.train(
        model,
        splits[0],
        steps=steps,
        batch_size=2 * QUERIES,
        optimizers=optimizers,
        validation=lambda: -accuracy(model, reference, splits[1], k),
        validate_every=max(steps // 2, 1) if steps < 1000 else steps // 4,
        generator=generator,
        progress=False,
    )
    return model, splits


def trial(
    method: str, data: str, *, split: str = "test", k: int = 5, mirror: bool = False, **options: Any
) -> Row:
    """Train, then score on the "validation" or the "test" split.

    With `mirror`, an image's embedding is the mean of its own and that of its mirror image.
    """
    model, (train, validation, test) = fit(method, data, k=k, **options)

    def embed(images: Tensor) -> Tensor:
        return (model(images) + model(images.flip(-1))) / 2 if mirror else model(images)

    return {"accuracy": accuracy(embed, train, test if split == "test" else validation, k)}


def best_on_fashion(chapter: Chapter, name: str, steps: int, **source: Any) -> None:
    """Choose k and the scale by short runs on validation, then record long ones, if `steps` > 0."""
    method, scales = LONG[name]
    shared = {"method": method, "mirror": True, **source}
    trials = grid(**shared, k=[5, 15], scale=scales, steps=steps // 6, split="validation", seed=100)
    options: Row = {"value": "accuracy", "maximise": True}
    (best,) = tuning.tune(
        chapter, name, trial, trials if steps else [], ["method"], ["k", "scale"], **options
    )
    chapter.run(
        name, trial, grid(**shared | best, steps=steps, seed=chapter.seeds if steps else [])
    )
