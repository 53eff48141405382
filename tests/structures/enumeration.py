"""Every solution of each structure, listed without the library's help."""

import itertools
import math

import pytest
import torch

import spenlib as sl
from spenlib.randomness import seeded
from spenlib.structures.structure import as_structure


def random_scores(shape, seed):
    """Scores that are distinct, tied, or partly forbidden, by turns."""
    g = seeded(seed)
    scores = torch.randn(shape, generator=g, dtype=torch.float64)
    scores = scores.round() if seed % 2 else scores
    return scores.masked_fill(torch.rand(shape, generator=g) < 0.2 * (seed % 3), -math.inf)


def indicator(shape, entries):
    solution = torch.zeros(shape, dtype=torch.float64)
    for entry in entries:
        solution[entry] = 1
    return solution


def subsets(n, *sizes):
    sizes = sizes or range(n + 1)
    return [indicator(n, c) for size in sizes for c in itertools.combinations(range(n), size)]


def matchings(n, m, shape=None):
    if n > m:
        return [one.T for one in matchings(m, n, shape and shape[::-1])]
    return [indicator(shape or (n, m), enumerate(p)) for p in itertools.permutations(range(m), n)]


def chains(length, classes, padded=None):
    shape, every = (padded or length, 1 + classes, classes), []
    for path in itertools.product(range(classes), repeat=length):
        pairs = [(t, 1 + path[t - 1], path[t]) for t in range(1, length)]
        every.append(indicator(shape, pairs + [(t, 0, c) for t, c in enumerate(path)]))
    return every


def paths(edges, source, target):
    def walks(node):
        if node == target:
            return [[]]
        out = [(index, head) for index, (tail, head) in enumerate(edges) if tail == node]
        return [[index, *rest] for index, head in out for rest in walks(head)]

    return [indicator(len(edges), walk) for walk in walks(source)]


def totals(scores, solutions):
    """Return the score of each of a stack of solutions, where 0 times -inf is 0."""
    return scores.where(solutions.bool(), 0).flatten(1).sum(1)


def brute_force(every):
    """Return an argmax function that tries every solution."""
    stack = torch.stack(every)
    return lambda scores: stack[[int(totals(one, stack).argmax()) for one in scores]]


def assert_ranking(structure, scores, stacks, k):
    """Check the k best and the argmax of a batch whose item i has the solutions ``stacks[i]``."""
    argmax = as_structure(structure).argmax
    ranked = [totals(*pair).sort(descending=True)[0] for pair in zip(scores, stacks, strict=True)]
    if any(one[0] == -math.inf for one in ranked):
        for use in (argmax, lambda scores: sl.k_best(scores, structure, k)):
            with pytest.raises(ValueError, match="no feasible solution.* in batch item"):
                use(scores)
        return
    found, values = sl.k_best(scores, structure, k)
    best = argmax(scores)
    assert found.shape == (len(scores), k, *scores.shape[1:])
    assert found.dtype == values.dtype == scores.dtype
    assert (values[:, 1:] <= values[:, :-1]).all()
    for item, stack in enumerate(stacks):
        expected = torch.cat([ranked[item], values.new_full((k,), -math.inf)])[:k]
        torch.testing.assert_close(values[item], expected)
        real = int(expected.isfinite().sum())
        mine = torch.cat([best[item, None], found[item, :real]])
        torch.testing.assert_close(totals(scores[item], mine), expected[[0, *range(real)]])
        assert (mine[:, None] == stack).flatten(2).all(2).any(1).all()
        assert len(found[item, :real].unique(dim=0)) == real
        assert not found[item, real:].any()
