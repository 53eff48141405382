import pytest
import torch

from notebooks.support import puzzle_study, puzzles
from notebooks.support.puzzle_rivals import Autoregressive
from spenlib.randomness import seeded


def test_the_solver_finds_the_known_numbers_of_solutions():
    assert len(puzzles.queens(8, 0.0, 0).solutions) == 92
    assert sum(1 for _ in puzzles.dominoes(0, 1).rules.solutions()) == 6728


def test_no_test_input_or_unseen_solution_is_trained_on():
    puzzle = puzzles.queens(8, 0.3, 0)
    (x, y), (test,) = puzzle.train, puzzle.test.values()
    assert puzzle.valid(x, y[:, None]).all()
    assert puzzle.unseen.sum() == 28
    assert (y @ puzzle.solutions[puzzle.unseen].T).max() < 8
    assert torch.cdist(x, torch.cat([test, puzzle.validation])).min() > 0.5


def test_the_judge_counts_copies_once_and_refuses_lost_clues():
    puzzle = puzzles.queens(8, 0.0, 0)
    x = torch.zeros(1, 64).index_fill(1, torch.tensor(0), 1)
    fits = puzzle.solutions[:, 0] == 1  # A queen in the corner has four completions.
    answers = torch.cat([puzzle.solutions[fits][[0, 0, 1]], puzzle.solutions[~fits][:1]])
    row = puzzle_study.judge(puzzle, x, answers[None])
    assert (row["first"], row["valid"], row["coverage"], row["distinct"]) == (100, 75, 50, 2)


def test_a_full_beam_lists_answers_in_the_order_of_their_likelihood():
    network, x = Autoregressive(6, 2, 8, seeded(0)), torch.zeros(1, 6)
    losses = [network.loss(x, one[None], None).item() for one in network.decode(x, 8)[0]]
    assert losses == sorted(losses)
    assert torch.tensor(losses).neg().exp().sum() == pytest.approx(1)
