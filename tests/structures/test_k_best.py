"""The K best, and the argmax beside them, against enumeration."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import Bounds, LinearConstraint, linear_sum_assignment, milp

import spenlib as sl
from tests.structures import enumeration as every
from tests.structures.enumeration import brute_force, random_scores, totals

small, counts, seeds = st.integers(1, 4), st.integers(1, 30), st.integers(0, 9999)
GRID = sl.ShortestPath.grid(2, 3)
KINDS = [
    (sl.Categorical(), every.subsets(3, 1)),
    (sl.TopK(2), every.subsets(4, 2)),
    (sl.Binary(), every.subsets(3)),
    (sl.Matching(), every.matchings(2, 3)),
    (sl.Chain(), every.chains(2, 2)),
    (GRID, every.paths(GRID.edges, 0, 5)),
    (brute_force(every.subsets(3, 0, 1, 2)), every.subsets(3, 0, 1, 2)),
]


def assert_ranked(structure, solutions, k, seed):
    """Check a batch in which item i has the solutions ``solutions[i]``."""
    stacks = [torch.stack(one) for one in solutions]
    scores = random_scores((len(stacks), *stacks[0].shape[1:]), seed)
    scores = scores.float() if seed % 5 == 0 else scores
    every.assert_ranking(structure, scores, stacks, k)


@given(small, st.integers(0, 4), counts, seeds)
def test_top_k(chosen, spare, k, seed):
    assert_ranked(sl.TopK(chosen), [every.subsets(chosen + spare, chosen)] * 2, k, seed)
    assert_ranked(sl.TopK(chosen), [every.subsets(chosen + spare, chosen)], 1 + k % 3, seed)


@given(st.integers(1, 6), counts, seeds)
def test_binary(size, k, seed):
    assert_ranked(sl.Binary(), [every.subsets(size)] * 2, k, seed)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), max_size=2), counts, seeds)
def test_padded_matchings(sizes, k, seed):
    rows, columns = zip((4, 5), (4, 4), *sizes, strict=True)
    solutions = [every.matchings(n, m, (4, 5)) for n, m in zip(rows, columns, strict=True)]
    assert_ranked(sl.Matching(rows=rows, columns=columns), solutions, 4 * k, seed)


@given(st.lists(small, min_size=1, max_size=3), st.integers(1, 3), counts, seeds)
def test_padded_chains(lengths, classes, k, seed):
    solutions = [every.chains(length, classes, 4) for length in lengths]
    assert_ranked(sl.Chain(lengths=lengths), solutions, k, seed)


@given(st.permutations(range(7)), st.integers(0, 16), counts, seeds)
def test_paths_with_parallel_edges_dead_ends_and_nodes_in_any_order(names, extra, k, seed):
    rng = np.random.default_rng(seed)
    pairs = [(1, 2), (2, 4), (4, 5), *(sorted(rng.choice(7, 2, False)) for _ in range(extra))]
    edges = [(names[tail], names[head]) for tail, head in rng.permutation(pairs)]
    sources, targets = [names[1], names[2], names[1]], [names[5], names[5], names[4]]
    solutions = [every.paths(edges, *ends) for ends in zip(sources, targets, strict=True)]
    assert_ranked(sl.ShortestPath(edges, sources, targets), solutions, k, seed)


@given(st.lists(st.sets(st.integers(0, 31), min_size=1), min_size=1, max_size=2), counts, seeds)
def test_a_users_solver_of_any_family_with_data_for_each_item(families, k, seed):
    solutions = [[every.subsets(5)[index] for index in family] for family in families]
    solvers = [brute_force(one) for one in solutions]

    def argmax(scores):
        return torch.cat([solve(one[None]) for solve, one in zip(solvers, scores, strict=True)])

    assert_ranked(argmax, solutions, k, seed)


@pytest.mark.parametrize(("structure", "single"), KINDS[:-1])
@given(st.sampled_from([(1,), (2,), (3,), (2, 1)]), counts, seeds)
def test_further_axes_hold_parts_of_one_solution(structure, single, axes, k, seed):
    joint = itertools.product(single, repeat=math.prod(axes))
    joint = [torch.stack(parts).unflatten(0, axes) for parts in joint]
    assert_ranked(structure, [joint] * 2, k, seed)


@pytest.mark.parametrize(("structure", "solutions"), KINDS)
@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_finite_masks_rank_as_in_exact_arithmetic(structure, solutions, mask, g):
    scores = torch.randn(6, *solutions[0].shape, generator=g)
    scores = scores.masked_fill(torch.rand(scores.shape, generator=g) < 0.4, mask)
    found, values = sl.k_best(scores, structure, len(solutions))
    assert values.isfinite().all()
    for one, mine in zip(scores, found, strict=True):
        exact = [[sum(map(Fraction, one[y > 0].tolist())) for y in ys] for ys in (mine, solutions)]
        assert all(abs(a - b) < 1e-4 for a, b in zip(exact[0], sorted(exact[1])[::-1], strict=True))


def by_scipy(scores):
    found = np.zeros(scores.shape)
    for solution, one in zip(found, scores, strict=True):
        solution[linear_sum_assignment(one, maximize=True)] = 1
    return found


@pytest.mark.parametrize("shape", [(12, 12), (5, 14), (9, 6)])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-9, 0), (1e6, 0), (1, -500)])
def test_murty_agrees_with_lawler_over_scipy_in_any_units(shape, scale, shift, g):
    scores = scale * torch.randn(2, *shape, generator=g).double() + shift
    scores[:, 0, :2] = -math.inf
    torch.testing.assert_close(*(sl.k_best(scores, s, 25) for s in (sl.Matching(), by_scipy)))


def test_a_knapsack_by_milp(g):
    weights, scores = 1 + torch.rand(6, generator=g).double(), torch.randn(1, 6, generator=g)
    limit = LinearConstraint(weights.numpy(), ub=4)

    def solver(scores):
        return milp(-scores[0].numpy(), integrality=1, bounds=Bounds(0, 1), constraints=limit).x[
            None
        ]

    packs = torch.stack([one for one in every.subsets(6) if one @ weights <= 4])
    torch.testing.assert_close(sl.k_best(scores, solver, 6)[1][0], totals(scores, packs).topk(6)[0])


def test_a_subclass_with_its_own_solver_is_ranked_by_that_solver():
    class NeverFirst(sl.Categorical):
        def solve(self, scores):
            return super().solve(scores.index_fill(-1, torch.tensor(0), -math.inf))

    _, values = sl.k_best(torch.tensor([[3.0, 1, 2]]), NeverFirst(), 3)
    assert values.tolist() == [[2, 1, -math.inf]]


@pytest.mark.parametrize(("structure", "solutions"), KINDS)
def test_values_carry_the_gradient_in_any_dtype_and_layout(structure, solutions, dtype, g):
    scores = torch.randn(3, *solutions[0].shape, 2, generator=g).to(dtype)[..., 0].requires_grad_()
    found, values = sl.k_best(scores, structure, 9)
    (slope,) = torch.autograd.grad(values.logsumexp(1).sum(), scores)
    weights = values.detach().softmax(1)
    expected = torch.einsum("bk,bk...->b...", weights, found)
    torch.testing.assert_close(slope, expected, atol=0.03, rtol=0)
    assert torch.equal(found, sl.k_best(scores.double().contiguous(), structure, 9)[0].to(dtype))


@pytest.mark.parametrize(("structure", "solutions"), KINDS)
def test_bad_sizes_are_refused(structure, solutions):
    scores = torch.zeros(2, *solutions[0].shape)
    with pytest.raises(MemoryError, match="k=1000000000000 solutions"):
        sl.k_best(scores, structure, 10**12)
    with pytest.raises(ValueError, match="k must be a whole number of at least 1, got 0"):
        sl.k_best(scores, structure, 0)
    with pytest.raises(ValueError, match="no empty axis"):
        sl.k_best(scores[:0], structure, 2)


@pytest.mark.parametrize(("structure", "solutions"), KINDS)
@given(st.integers(1, 5), seeds)
def test_each_score_set_takes_its_best_new_solution(structure, solutions, k, seed):
    stack = torch.stack(solutions)
    sets = random_scores((2, 2, *stack.shape[1:]), seed).maximum(stack[1].log())
    sets = sets[:, [0, 0, 1, 0, 1][:k]]
    answers = sl.distinct_argmax(sets, structure)
    for index, scores in enumerate(sets.unbind(1)):
        plain = getattr(structure, "argmax", structure)(scores)
        assert (answers == plain[:, None]).flatten(2).all(2).any(1).all()
        for one, mine in zip(scores, answers, strict=True):
            used = (stack[:, None] == mine[:index]).flatten(2).all(2).any(1)
            left = totals(one, stack).masked_fill(used, -math.inf).max()
            expected = left if left > -math.inf else totals(one, stack).max()
            torch.testing.assert_close(totals(one, mine[index, None])[0], expected)
            assert left == -math.inf or not (mine[:index] == mine[index]).flatten(1).all(1).any()


def test_a_sum_beyond_the_dtype_stays_finite_and_keeps_its_gradient():
    scores = torch.tensor([[-4e4, -5e4, -3e4]]).half().requires_grad_()
    _, values = sl.k_best(scores, sl.TopK(2), 4)
    values[0, 0].backward()
    assert values.tolist() == [[-65504] * 3 + [-math.inf]]
    assert scores.grad.tolist() == [[1, 0, 1]]


def test_many_solutions_of_several_parts_agree_with_all_sums(g):
    scores = torch.randn(1, 2, 70, generator=g).double()
    sums = (scores[0, 0, :, None] + scores[0, 1]).flatten()
    torch.testing.assert_close(sl.k_best(scores, sl.Categorical(), 3000)[1][0], sums.topk(3000)[0])


def test_the_memory_that_a_ranking_needs_counts_too(monkeypatch):
    monkeypatch.setattr("spenlib.checks._capacity", lambda device: 1e7)
    with pytest.raises(MemoryError, match="k=1000 solutions"):
        sl.k_best(torch.zeros(1, 1000), sl.Binary(), 1000)
