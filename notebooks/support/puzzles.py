"""Puzzles whose rules forbid pairs of entries: their data, an exact solver, and a judge."""

import functools
import itertools
import math
import operator
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn import functional

from spenlib.randomness import permutation, seeded

Pairs = tuple[Tensor, Tensor]


class Rules:
    """Labels with `classes` values each, of which the entries marked in `clash` (D, D) conflict."""

    def __init__(self, clash: Tensor, classes: int) -> None:
        self.clash, self.classes, self.labels = clash.float(), classes, len(clash) // classes
        # As bits of one integer: the entries that each entry leaves open.
        rows = np.packbits(~clash.numpy(), axis=1, bitorder="little")
        self.leaves = [int.from_bytes(row.tobytes(), "little") for row in rows]
        self.possible = sum(leaves & 1 << entry for entry, leaves in enumerate(self.leaves))

    def obeyed(self, y: Tensor) -> Tensor:
        """Say whether each one-hot answer (..., D) is complete and breaks no rule."""
        return ((y @ self.clash * y).sum(-1) == 0) & (y.sum(-1) == self.labels)

    def solutions(
        self,
        clues: Tensor | None = None,
        order: random.Random | None = None,
        patience: float = math.inf,
    ) -> Iterator[Tensor]:
        """Yield every solution, by backtracking on the label with the fewest classes left.

        It gives up after `patience` choices.
        """
        size, full, choices = self.classes, 2**self.classes - 1, itertools.count()

        def extend(chosen: list[int], free: set[int], left: int) -> Iterator[Tensor]:
            if not free:
                yield torch.zeros(len(self.clash)).index_fill(0, torch.tensor(chosen), 1)
                return
            if next(choices) > patience:
                return
            label = min(free, key=lambda one: (left >> one * size & full).bit_count())
            entries = [one for one in range(label * size, (label + 1) * size) if left >> one & 1]
            if order:
                order.shuffle(entries)
            for entry in entries:
                yield from extend([*chosen, entry], free - {label}, left & self.leaves[entry])

        given = [] if clues is None else clues.nonzero()[:, 0].tolist()
        left = functools.reduce(operator.and_, (self.leaves[one] for one in given), self.possible)
        return extend(given, set(range(self.labels)) - {entry // size for entry in given}, left)


class Puzzle(NamedTuple):
    """Inputs and answers for training, and inputs for validation and testing.

    Attributes:
        rules: The true rules, for judging alone.
        ties: Which pairs of entries a model is told are alike.
        solutions: Every solution of the empty board, where those are few.
        unseen: Which of those occur in no training example.
    """

    rules: Rules
    ties: Tensor | None
    train: Pairs
    validation: Tensor
    test: dict[str, Tensor]
    solutions: Tensor | None = None
    unseen: Tensor | None = None

    def valid(self, x: Tensor, y: Tensor) -> Tensor:
        """Say whether each answer (B, K, D) keeps the clues x (B, D) and the rules."""
        return self.rules.obeyed(y) & (y >= x[:, None]).all(-1)


def _offsets(values: Tensor) -> Tensor:
    return (values[:, None] - values).abs()


@functools.cache
def queens(n: int, unseen_share: float, seed: int, inputs: int = 400) -> Puzzle:
    """Boards that keep 1 to 3 queens of a solution, split 75 : 10 : 15 by input.

    Each row is a label, whose class is its queen's column. Inputs for validation and testing are
    drawn in proportion to their number of solutions.
    """
    square, generator = torch.arange(n * n), seeded(seed)
    rows, columns = _offsets(square // n), _offsets(square % n)
    rules = Rules((rows > 0) & ((columns == 0) | (columns == rows)), n)
    solutions = torch.stack(list(rules.solutions()))
    unseen = permutation(len(solutions), generator) < unseen_share * len(solutions)
    kept = [one for size in (1, 2, 3) for one in itertools.combinations(range(n), size)]
    shown = torch.tensor([[row in one for row in range(n)] for one in kept])
    x = (solutions[:, None] * shown.repeat_interleave(n, 1)).flatten(0, 1)
    answer = torch.arange(len(solutions)).repeat_interleave(len(kept))
    # The columns of the clues, read as the digits of one number, name an input.
    digits = (x.view(-1, n, n) @ torch.arange(1.0, n + 1)).long()
    names, name = (digits * (n + 1) ** torch.arange(n)).sum(1).unique(return_inverse=True)
    place = (permutation(len(names), generator) / len(names))[name]
    train = (place < 0.75) & ~unseen[answer]
    validation, test = (
        part[permutation(len(part), generator)[:inputs]]
        for part in (x[(place >= 0.75) & (place < 0.85)], x[place >= 0.85])
    )
    pairs = x[train], solutions[answer[train]]
    return Puzzle(
        rules, rows * n + columns, pairs, validation, {"1 to 3 queens": test}, solutions, unseen
    )


def with_clues(y: Tensor, classes: int, counts: Tensor | int, generator: Generator) -> Tensor:
    """Keep so many random labels of each answer (B, D), and blank the others."""
    ranks = torch.rand(len(y), y.shape[1] // classes, generator=generator).argsort(1)
    return y * (ranks < counts).repeat_interleave(classes, 1)


def _sampled(
    rules: Rules, ties: Tensor | None, shown: range, tested: list[int], seed: int, inputs: int
) -> Puzzle:
    """Show 1,000 random solutions, each with 16 sets of clues. Tests keep clues of fresh ones."""
    generator, order, classes = seeded(seed), random.Random(seed), rules.classes
    solved = torch.stack([next(rules.solutions(order=order)) for _ in range(1000 + 2 * inputs)])
    train, validation, test = solved.split([1000, inputs, inputs])
    y = train.repeat(16, 1)
    counts = torch.randint(shown.start, shown.stop, (len(y), 1), generator=generator)
    pairs = with_clues(y, classes, counts, generator), y
    tests = {f"{count} clues": with_clues(test, classes, count, generator) for count in tested}
    return Puzzle(rules, ties, pairs, with_clues(validation, classes, tested[-1], generator), tests)


@functools.cache
def sudoku(seed: int, inputs: int = 60) -> Puzzle:
    """Each pair of cells has one weight for equal digits, and one for different ones."""
    entry = torch.arange(729)
    cell, same = entry // 9, _offsets(entry % 9) == 0
    groups = cell // 9, cell % 9, cell // 27 * 3 + cell % 9 // 3
    together = torch.stack([_offsets(group) == 0 for group in groups]).any(0)
    rules = Rules(together & same & (_offsets(cell) > 0), 9)
    ties = 2 * (81 * cell[:, None].minimum(cell) + cell[:, None].maximum(cell)) + same
    return _sampled(rules, ties, range(20, 61), [36, 25], seed, inputs)


@functools.cache
def seating(seed: int, inputs: int = 100) -> Puzzle:
    """Twelve guests each take a seat at a round table, and a third of the pairs must sit apart."""
    entry = torch.arange(144)
    guest, seats = entry // 12, _offsets(entry % 12)
    feuds = (torch.rand(12, 12, generator=seeded(seed)) < 1 / 3).triu(1)
    apart = (feuds | feuds.T)[guest[:, None], guest] & ((seats == 1) | (seats == 11))
    rules = Rules(apart | (seats == 0) & (_offsets(guest) > 0), 12)
    return _sampled(rules, None, range(1, 9), [3], seed, inputs)


@functools.cache
def dominoes(seed: int, inputs: int = 100) -> Puzzle:
    """Dominoes tile a 6 x 6 board: each black square joins one of its four white neighbours."""
    black = torch.tensor([(i, j) for i in range(6) for j in range(6) if (i + j) % 2])
    white = (black[:, None] + torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]])).flatten(0, 1)
    clash = (white[:, None] == white).all(-1)
    clash.diagonal().copy_(((white < 0) | (white > 5)).any(-1))
    return _sampled(Rules(clash, 4), None, range(1, 13), [4], seed, inputs)


def planted_graphs(count: int, nodes: int, degree: float, generator: Generator) -> Pairs:
    """Colour nodes at random, and join some that differ. Returns (B, n, n) and (B, 3n)."""
    colours = torch.randint(3, (count, nodes), generator=generator)
    chance = 1.5 * degree / (nodes - 1)
    edges = (torch.rand(count, nodes, nodes, generator=generator) < chance).triu(1)
    edges &= colours[:, None] != colours[..., None]
    return (edges | edges.mT).float(), functional.one_hot(colours, 3).flatten(1).float()


def colouring_rules(graph: Tensor) -> Rules:
    """Return the rule that neighbours in a graph (n, n) differ."""
    return Rules(torch.kron(graph.contiguous(), torch.eye(3)) > 0, 3)


def colour_exactly(graph: Tensor, generator: Generator) -> Tensor:
    """Colour a graph that can be coloured. One bad early choice can take hours, so it restarts."""
    patience, found = 1000.0, None
    while found is None:
        order, patience = permutation(len(graph), generator), 1.5 * patience
        found = next(colouring_rules(graph[order][:, order]).solutions(patience=patience), None)
    return found.view(-1, 3)[order.argsort()].flatten()
