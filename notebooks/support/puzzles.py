"""Puzzles whose rules forbid pairs of entries: their data, an exact solver, and a judge."""

import functools
import itertools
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

    def obeyed(self, y: Tensor) -> Tensor:
        """Say whether each one-hot answer (..., D) is complete and breaks no rule."""
        return ((y @ self.clash * y).sum(-1) == 0) & (y.sum(-1) == self.labels)

    def solutions(
        self, clues: Tensor | None = None, order: random.Random | None = None
    ) -> Iterator[Tensor]:
        """Yield every solution, by backtracking on the label with the fewest classes left."""
        size, full = self.classes, 2**self.classes - 1

        def extend(chosen: list[int], free: set[int], left: int) -> Iterator[Tensor]:
            if not free:
                yield torch.zeros(len(self.clash)).index_fill(0, torch.tensor(chosen), 1)
                return
            label = min(free, key=lambda one: (left >> one * size & full).bit_count())
            entries = [one for one in range(label * size, (label + 1) * size) if left >> one & 1]
            if order:
                order.shuffle(entries)
            for entry in entries:
                yield from extend([*chosen, entry], free - {label}, left & self.leaves[entry])

        given = [] if clues is None else clues.nonzero()[:, 0].tolist()
        left = functools.reduce(operator.and_, (self.leaves[entry] for entry in given), -1)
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
    ties: Tensor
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
def queens(n: int, unseen_share: float, seed: int, inputs: int = 500) -> Puzzle:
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
    return Puzzle(rules, rows * n + columns, pairs, validation, {"": test}, solutions, unseen)


def with_clues(y: Tensor, classes: int, counts: Tensor | int, generator: Generator) -> Tensor:
    """Keep so many random labels of each answer (B, D), and blank the others."""
    ranks = torch.rand(len(y), y.shape[1] // classes, generator=generator).argsort(1)
    return y * (ranks < counts).repeat_interleave(classes, 1)


@functools.cache
def sudoku(seed: int, inputs: int = 100) -> Puzzle:
    """1,000 solved grids, each shown with 16 sets of 20 to 60 clues. Tests use other grids."""
    entry, generator, order = torch.arange(729), seeded(seed), random.Random(seed)
    cell, same = entry // 9, _offsets(entry % 9) == 0
    groups = cell // 9, cell % 9, cell // 27 * 3 + cell % 9 // 3
    together = torch.stack([_offsets(group) == 0 for group in groups]).any(0)
    rules = Rules(together & same & (_offsets(cell) > 0), 9)
    grids = torch.stack([next(rules.solutions(order=order)) for _ in range(1000 + 2 * inputs)])
    train, validation, test = grids.split([1000, inputs, inputs])
    y = train.repeat(16, 1)
    x = with_clues(y, 9, torch.randint(20, 61, (len(y), 1), generator=generator), generator)
    ties = 2 * (81 * cell[:, None].minimum(cell) + cell[:, None].maximum(cell)) + same
    tests = {f"{count} clues": with_clues(test, 9, count, generator) for count in (36, 25)}
    return Puzzle(rules, ties, (x, y), with_clues(validation, 9, 25, generator), tests)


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
