"""K discrete answers: three tasks, the ways to get K answers, and one run."""

import itertools
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

import spenlib as sl
from notebooks.support import sorting
from spenlib.datasets import load_digits
from spenlib.experiments.sweeps import Row, grid
from spenlib.randomness import layer, normal, perceptron, seeded

TASKS = SORTING, DIGITS, TAGGING = ["hidden direction", "digits", "tagging"]
BEST, DRAWS, SETS, SPEN = "K best", "noisy draws", "K score sets", "relaxed SPEN"
QUIET, NOISY, DISTINCT = "K sets, trained without noise", "K sets, with noise", "K sets, distinct"
TAGS, WORDS, SHORTEST, LONGEST = 5, 12, 4, 10
EPSILON = -3.0


def hidden_direction(count: int, generator: Generator, device: str) -> tuple[Tensor, Tensor]:
    """Draw ten numbers, and their ranks upwards or downwards by the toss of a coin."""
    x = torch.rand(count, 10, generator=generator)
    coin = torch.rand(count, 1, generator=generator) - 0.5
    return x.to(device), sorting.ranks(x * coin.sign()).to(device)


def sentences(count: int, generator: Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Draw a hidden Markov model, then its one-hot words and tags, which are zero in the padding.

    The third tensor holds the model's own packed scores, whose K best are the likeliest taggings.
    """
    follows, emits = (
        (2 * normal((TAGS, size), torch.empty(0), generator)).softmax(1) for size in (TAGS, WORDS)
    )
    chain = [torch.randint(TAGS, (count,), generator=generator)]
    for _ in range(LONGEST - 1):
        chain.append(follows[chain[-1]].multinomial(1, generator=generator)[:, 0])
    tags = torch.stack(chain, 1)
    words = emits[tags.flatten()].multinomial(1, generator=generator).view_as(tags)
    lengths = torch.randint(SHORTEST, LONGEST + 1, (count, 1, 1), generator=generator)
    real = (torch.arange(LONGEST)[:, None] < lengths).float()
    x, y = functional.one_hot(words, WORDS) * real, functional.one_hot(tags, TAGS) * real
    return x, y, sl.Chain.pack(x @ emits.log().T, follows.log())


def splits(task: str, generator: Generator, device: str) -> list[Any]:
    """Return the training, validation and test data. Targets are one-hot along the last axis."""
    if task == SORTING:
        fresh = (hidden_direction(32, generator, device) for _ in itertools.count())
        return [fresh, *(hidden_direction(1000, seeded(10**6 + part), device) for part in (0, 1))]
    if task == TAGGING:
        x, y, _ = (part.to(device).split([2000, 500, 1000]) for part in sentences(3500, generator))
        return list(zip(x, y, strict=True))
    halves = [
        (images > 0.5).float().view(-1, 2, 32).to(device).unbind(1) for images, _ in load_digits()
    ]
    return [(upper, torch.stack([1 - lower, lower], -1)) for upper, lower in halves]


class ScoreSets(nn.Module):
    """A network with one set of scores or with K, trained and decoded as `method` says."""

    def __init__(self, task: str, method: str, k: int, generator: Generator) -> None:
        super().__init__()
        self.task, self.method, self.k = task, method, k
        self.sets = sets = k if method in (SETS, QUIET) else 1
        self.layers: nn.Module
        if task == TAGGING:
            self.layers = layer(nn.Linear, WORDS, sets * TAGS, generator=generator)
            self.pairs = nn.Parameter(torch.zeros(1, sets, 1, TAGS, TAGS))
        else:
            widths = (1, 32, sets * 10) if task == SORTING else (32, 128, sets * 64)
            self.layers = perceptron(*widths, activation=nn.ReLU, generator=generator)

    def forward(self, x: Tensor) -> tuple[Tensor, sl.Structure]:
        """Return the scores (B, sets, ...) and the structure for this batch."""
        if self.task == DIGITS:
            return self.layers(x).view(len(x), self.sets, 32, 2), sl.Categorical()
        each = self.layers(2 * x[..., None] - 1 if self.task == SORTING else x)
        each = each.unflatten(-1, (self.sets, -1)).transpose(1, 2)
        if self.task == SORTING:
            return each, sl.Matching()
        return sl.Chain.pack(each, self.pairs), sl.Chain(lengths=x.sum((1, 2)))

    def loss(self, x: Tensor, y: Tensor, generator: Generator, relax: float = 0.0) -> Tensor:
        """Count the wrong positions. The model for the K best draws K samples, for equal work."""
        scores, structure = self(x)
        costs = sl.Chain.pack(1 - y) if self.task == TAGGING else 1 - y
        arguments = costs, structure, float(self.method != QUIET), EPSILON
        if self.method == BEST:
            return sl.direct_loss(scores[:, 0], *arguments, self.k, generator=generator)
        sets = scores.expand(-1, self.k, *scores.shape[2:])
        return sl.oracle_direct_loss(sets, *arguments, relax=relax, generator=generator)


def answers(model: nn.Module, x: Tensor, way: str) -> Tensor:
    """Return K one-hot answers for each input, (B, K, positions, choices)."""
    if not isinstance(model, ScoreSets):
        pixels = sl.Box().round(model(x))
        return torch.stack([1 - pixels, pixels], -1)
    scores, structure = model(x)
    if way == BEST:
        found, _ = sl.k_best(scores[:, 0], structure, model.k)
    elif way in (DRAWS, NOISY):
        sets = scores.expand(-1, model.k, *scores.shape[2:])
        (found,) = sl.sample_perturbed(sets, structure, generator=seeded(0))
    elif way == DISTINCT:
        found = sl.distinct_argmax(scores, structure)
    else:
        found = structure.argmax(scores)
    return found[..., 0, :] if model.task == TAGGING else found


def judge(found: Tensor, y: Tensor) -> Row:
    """Return the percentage of wrong positions in the best answer, and how many answers differ."""
    right = (found * y[:, None]).sum((2, 3)).amax(1) / y.sum((1, 2))
    copies = (found[:, None] == found[:, :, None]).flatten(3).all(3).sum(2)
    return {"wrong": 100 * (1 - right.mean().item()), "distinct": (1 / copies).sum(1).mean().item()}


def fit(
    task: str,
    method: str,
    learning_rate: float,
    relax: float,
    k: int,
    steps: int,
    seed: int,
    device: str,
) -> tuple[nn.Module, tuple[Tensor, Tensor], float]:
    """Return the trained model, the test data, and the least percentage wrong on validation."""
    generator = seeded(seed)
    train, (x, y), test = splits(task, generator, device)
    model: nn.Module
    if method == SPEN:
        energy = sl.MLPEnergy(32, 32, hidden=128, local=0, generator=generator)
        starts = sl.LearnedStarts(k, 32, generator=generator)
        descent = sl.GradientDescent(3, step_size=30.0)
        model = sl.RandomizedSPEN(energy, starts, descent, domain=sl.Box())
        train = train[0], train[1][..., 1]
    else:
        model = ScoreSets(task, method, k, generator)
    history = sl.train(
        model.to(device),
        train,
        steps=steps,
        learning_rate=learning_rate,
        loss_options=lambda done: {"relax": relax * max(1 - 2 * done, 0)},
        validation=lambda: judge(answers(model, x, method), y)["wrong"],
        generator=generator,
        progress=False,
    )
    return model, test, min(history.validation.values())


def trial(**setting: Any) -> list[Row]:
    """Train once, and return a row for each way to read the model's answers."""
    model, (x, y), validation = fit(**setting)
    ways = [SETS, NOISY, DISTINCT] if setting["method"] == SETS else [setting["method"]]
    rows = [{"way": way} | judge(answers(model, x, way), y) for way in ways]
    if (setting["task"], setting["method"]) == (TAGGING, BEST):
        true = sentences(3500, seeded(setting["seed"]))[2][-len(x) :].to(x)
        found, _ = sl.k_best(true, sl.Chain(lengths=x.sum((1, 2))), setting["k"])
        rows.append({"way": "K best of the true model"} | judge(found[..., 0, :], y))
    return [row | {"validation": validation} for row in rows]


def candidates(**shared: Any) -> list[Row]:
    """List eight settings for each method on each task."""
    rates = [0.003, 0.01, 0.03, 0.1]
    relaxed = [
        *grid(task=TASKS, method=[DRAWS, SETS]),
        *grid(task=DIGITS, method=SPEN),
        *grid(task=TAGGING, method=QUIET),
    ]
    return [
        *grid(
            task=TASKS,
            method=BEST,
            learning_rate=[*rates, 0.001, 0.02, 0.05, 0.2],
            relax=0.0,
            **shared,
        ),
        *(
            run
            for one in relaxed
            for run in grid(**one, learning_rate=rates, relax=[0.0, 0.2], **shared)
        ),
    ]
