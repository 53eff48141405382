"""One run of the study of puzzles: train a method, let it answer in each of its ways, and judge."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor, nn

import spenlib as sl
from notebooks.support import puzzles
from notebooks.support.puzzle_rivals import Autoregressive, rounded_heads
from notebooks.support.puzzles import Puzzle
from spenlib.experiments.sweeps import Row
from spenlib.randomness import seeded

ANSWERS, STARTS, WIDTH = 20, 128, 256
EIGHT, TEN, UNSEEN, SUDOKU = "8 queens", "10 queens", "10 queens, 30% unseen", "Sudoku"
TASKS: dict[str, Callable[[int], Puzzle]] = {
    EIGHT: functools.partial(puzzles.queens, 8, 0.0),
    TEN: functools.partial(puzzles.queens, 10, 0.0),
    UNSEEN: functools.partial(puzzles.queens, 10, 0.3, inputs=800),
    SUDOKU: puzzles.sudoku,
    "Seating": puzzles.seating,
    "Dominoes": puzzles.dominoes,
}
TIED, UNTIED, HEADS, NETWORK = "Energy", "Energy, untied", "K heads", "Autoregressive"
NO_RANKING, NO_MIRROR = "Energy, no ranking", "Energy, gradient descent"
DEFAULTS, EXACT = "Energy, all defaults", "Exact solver"
SEARCH, PLAIN, LONG = "search", "20 descents", "20 long descents"
NO_ANNEALING, BEAM = "search, no annealing", "beam of 128"
Answer = Callable[[Tensor], Tensor]


def judge(puzzle: Puzzle, x: Tensor, answers: Tensor) -> Row:
    """Return percentages, and the number of distinct valid answers, for answers (B, 20, D)."""
    valid = puzzle.valid(x, answers)
    is_copy = (answers @ answers.mT == puzzle.rules.labels).tril(-1).any(-1)
    distinct = (valid & ~is_copy).sum(1)
    shares = {
        "first": valid[:, 0],
        "valid": valid,
        "ordered": (valid[:, 1:] <= valid[:, :-1]).all(1),
    }
    if puzzle.solutions is not None and puzzle.unseen is not None:
        counts = (puzzle.solutions >= x[:, None]).all(-1).sum(1)
        shares |= {"coverage": distinct / counts, "most": counts.clamp(max=ANSWERS) / counts}
        # Inputs were drawn in proportion to their solutions, which these weights undo.
        shares["coverage_by_input"] = (distinct / counts**2).sum() / (1 / counts).sum()
        if puzzle.unseen.any():
            matches = answers[valid] @ puzzle.solutions[puzzle.unseen].T == puzzle.rules.labels
            shares["unseen"] = matches.any(0)
    percentages = {name: 100 * share.float().mean().item() for name, share in shares.items()}
    return percentages | {"distinct": distinct.float().mean().item()}


def _fit(model: nn.Module, puzzle: Puzzle, g: Generator, device: str, **options: Any) -> None:
    data = [part.to(device) for part in puzzle.train]
    sl.train(model.to(device), data, generator=g, progress=False, **options)


def _long_descents(model: Any, puzzle: Puzzle, g: Generator, device: str) -> Answer:
    """Descend the trained energy for 200 equal steps, of the size that does best on validation."""

    def descents(decay: float, sharpness: float, x: Tensor) -> Tensor:
        optimizer = sl.MirrorDescent(200, step_size=sharpness * (1 - decay), decay=decay)
        starts = sl.UniformStarts(ANSWERS, x.shape[1])
        longer = sl.RandomizedSPEN(model.energy, starts, optimizer, domain=model.domain)
        return model.domain.round(longer.to(device).eval()(x, generator=g))

    held = puzzle.validation[:50]
    settings = itertools.product([0.3, 0.5, 0.7], [2, 3, 4.5, 7])
    ways = [functools.partial(descents, *setting) for setting in settings]
    return max(ways, key=lambda way: judge(puzzle, held, way(held.to(device)).cpu())["valid"])


def _energy(task: str, method: str, rate: float, puzzle: Puzzle, g: Generator, device: str) -> Any:
    dim, options = puzzle.validation.shape[1], dict[str, Any](learning_rate=rate)
    if method != DEFAULTS:
        options |= {"batch_size": 16, "steps": 600} if task == SUDOKU else {"batch_size": 32}
    if method == NO_RANKING:
        options["loss_options"] = lambda _: {"ranking": 0.0}
    model = sl.RandomizedSPEN(
        sl.PairwiseEnergy(dim, None if method == UNTIED else puzzle.ties),
        sl.UniformStarts(4 if task == SUDOKU else 8, dim),
        # The softmax's slope is about a tenth, so this step moves the logits as far.
        sl.GradientDescent(12, step_size=10.0) if method == NO_MIRROR else sl.MirrorDescent(),
        domain=sl.Box() if task == "Dominoes" else sl.Simplex(puzzle.rules.classes),
    )
    _fit(model, puzzle, g, device, **options)
    return model


def _ways(task: str, method: str, rate: float, puzzle: Puzzle, g: Generator, device: str) -> Any:
    """Train the method, and return it with its ways of giving 20 answers, the main one first."""
    dim, classes = puzzle.validation.shape[1], puzzle.rules.classes
    options: Row = {"learning_rate": rate, "batch_size": 32 if task == SUDOKU else 128}
    if method == EXACT:
        return None, {"backtracking": functools.partial(_solve, puzzle)}
    if method == HEADS:
        heads = sl.KHeads(dim, dim, ANSWERS, WIDTH, region=sl.Box(), generator=g)
        _fit(heads, puzzle, g, device, steps=700 if task == SUDOKU else 2500, **options)
        return heads, {"20 heads": functools.partial(rounded_heads, heads, classes)}
    if method == NETWORK:
        network = Autoregressive(dim, classes, WIDTH, g)
        _fit(network, puzzle, g, device, steps=1500 if task == SUDOKU else 2500, **options)
        return network, {
            BEAM: lambda x: network.decode(x, STARTS)[:, :ANSWERS],
            "20 samples": lambda x: network.decode(x, ANSWERS, g),
        }
    model = _energy(task, method, rate, puzzle, g, device)
    search = functools.partial(model.search, k=ANSWERS, generator=g, progress=False)

    def descents(x: Tensor) -> Tensor:
        start = torch.rand(len(x), ANSWERS, dim, generator=g).to(x)
        return model.domain.round(model(x, start=start))

    return model, {
        SEARCH: lambda x: search(x)[0],
        NO_ANNEALING: lambda x: search(x, steps=0)[0],
        PLAIN: descents,
    }


def _solve(puzzle: Puzzle, x: Tensor) -> Tensor:
    answers = torch.zeros(len(x), ANSWERS, x.shape[1])
    for row, clues in zip(answers, x.cpu(), strict=True):
        for answer, solution in zip(row, puzzle.rules.solutions(clues), strict=False):
            answer.copy_(solution)
    return answers


def trial(
    task: str,
    method: str,
    learning_rate: float,
    seed: int,
    tuning: bool = False,
    inputs: int | None = None,
    device: str = "cpu",
) -> list[Row]:
    """Return a row for each way of answering and each test or, when `tuning`, one on validation."""
    puzzle, g, start = TASKS[task](seed), seeded(seed), time.process_time()
    model, ways = _ways(task, method, learning_rate, puzzle, g, device)
    weights = sum(one.numel() for one in model.parameters()) if model else 0
    shared = {"train_seconds": time.process_time() - start, "weights": weights}
    if tuning:
        x = puzzle.validation[: 16 if task == SUDOKU else 100]
        answers = next(iter(ways.values()))(x.to(device)).cpu()
        clashes = (answers @ puzzle.rules.clash * answers).sum(-1).mean().item()
        # Broken rules decide between settings that find equally many solutions, or none.
        return [{"validation": judge(puzzle, x, answers)["distinct"] - clashes / 1000}]
    if (task, method) == (UNSEEN, TIED):
        ways[LONG] = _long_descents(model, puzzle, g, device)
    rows = []
    for (way, answer), (test, x) in itertools.product(ways.items(), puzzle.test.items()):
        x, start = x[:inputs], time.process_time()
        answers = torch.cat([answer(part.to(device)).cpu() for part in x.split(50)])
        cost = {"milliseconds": 1e3 * (time.process_time() - start) / len(x)}
        rows.append({"way": way, "test": test} | judge(puzzle, x, answers) | cost | shared)
    return rows


class Colouring(nn.Module):
    """An energy with one weight for each pair of colours at the two ends of an edge."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3, 3))

    def forward(self, graph: Tensor, y: Tensor) -> Tensor:
        """Map adjacency matrices (B, n, n) and colourings (B, K, 3n) to energies (B, K)."""
        colours = y.unflatten(-1, (-1, 3)).mT
        around = (colours.flatten(1, 2) @ graph).view_as(colours)
        return ((colours @ around.mT) * self.weight).sum((-1, -2)) / 2


def colouring_trial(seed: int, graphs: int = 40, device: str = "cpu") -> list[Row]:
    """Train at the defaults on graphs of 8 nodes, and colour planted ones of 100."""
    g, start = seeded(seed), time.process_time()
    model = sl.RandomizedSPEN(
        Colouring(), sl.UniformStarts(8, 24), sl.MirrorDescent(), domain=sl.Simplex(3)
    ).to(device)
    data = [part.to(device) for part in puzzles.planted_graphs(2000, 8, 3.0, g)]
    sl.train(model, data, generator=g, progress=False)
    seconds, rows = time.process_time() - start, []
    search = functools.partial(model.search, k=1, dim=300, generator=g, progress=False)
    for degree in (3.0, 4.6, 7.0):
        x = puzzles.planted_graphs(graphs, 100, degree, g)[0]
        rules = [puzzles.colouring_rules(graph) for graph in x]
        for way, steps in [(NO_ANNEALING, 0), (SEARCH, 200)]:
            start = time.process_time()
            found = search(x.to(device), steps=steps)[0][:, 0].cpu()
            spent = time.process_time() - start
            solved = sum(bool(one.obeyed(y)) for one, y in zip(rules, found, strict=True))
            rows.append((degree, way, solved, spent))
        start = time.process_time()
        exact = [puzzles.colour_exactly(graph, seeded(seed)) for graph in x]
        solved = sum(bool(one.obeyed(y)) for one, y in zip(rules, exact, strict=True))
        rows.append((degree, EXACT, solved, time.process_time() - start))
    return [
        {"degree": degree, "way": way, "first": 100 * solved / graphs}
        | {"milliseconds": 1e3 * spent / graphs, "train_seconds": seconds}
        for degree, way, solved, spent in rows
    ]
