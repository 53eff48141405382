"""Paths, lengths and binary labels: their inputs, their noise, and an axis of K score sets."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csgraph, csr_array

import spenlib as sl
from spenlib.randomness import seeded

EDGES = [(7, 3), (3, 10**12), (7, 10**12), (3, 5)]


@pytest.mark.parametrize("form", [list, iter, np.array, torch.tensor, pd.DataFrame])
def test_edges_come_in_any_form_and_costs_are_negated(form):
    path = pickle.loads(pickle.dumps(sl.ShortestPath(form(EDGES), torch.tensor(7), 10**12)))
    costs = torch.tensor([[1.0, 1, 3, -9], [2, 2, 3, -9]])
    assert path.argmax(-costs).tolist() == [[1, 1, 0, 0], [0, 0, 1, 0]]


@pytest.mark.parametrize("names", ["abc", [(0, 0), (0, 1), (1, 1)]])
def test_nodes_may_have_names(names):
    a, b, c = names
    path = sl.ShortestPath([(b, c), (a, b), (a, c)], a, [c, b])
    assert path.argmax(torch.ones(2, 3)).tolist() == [[1, 1, 0], [0, 1, 0]]


@pytest.mark.parametrize(("rows", "columns"), [(1, 2), (4, 1), (40, 31)])
def test_a_grid_agrees_with_dijkstra_on_two_threads(rows, columns, monkeypatch, g):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    grid = sl.ShortestPath.grid(rows, columns)
    costs = torch.rand(90, 2 * rows * columns - rows - columns, generator=g).double()
    ends, shape = tuple(np.array(grid.edges, np.int32).T), (rows * columns,) * 2
    expected = [csgraph.dijkstra(csr_array((c, ends), shape), indices=0)[-1] for c in costs.numpy()]
    np.testing.assert_allclose((grid.argmax(-costs) * costs).sum(1), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([(0, 1), (1, 0), (2, 1)], 0, 2), "target 2 is unreachable.*source 0$"),
        (([(1, 1)], 1, 1), "source and target must differ"),
        (([(0, 1), (2, 3)], 0, 3), "target 3 is unreachable.*source 0$"),
        (([(0, 1), (1, 2)], [0, 2], 1), "target 1 is unreachable.*source 2 in batch item 1"),
        (([(0, 1)], 0, 9), "target must be a node of edges.*got 9"),
        (([(0, 1)], 1, 1), "source and target must differ"),
        (([(0, 1)], [0, 0], [1, 1, 1]), "equally many nodes, got 2 and 3"),
        (([], 0, 1), "edges must be one or more pairs"),
        ((torch.zeros(2, 5), 0, 1), r"shape \(E, 2\), got shape \(2, 5\)"),
    ],
)
def test_a_bad_graph_names_its_fault(arguments, message):
    with pytest.raises(ValueError, match=message):
        sl.ShortestPath(*arguments)


def test_scores_must_fit_the_graph_and_a_grid_the_memory():
    path = sl.ShortestPath([(0, 1), (1, 2)], [0, 1], 2)
    with pytest.raises(ValueError, match=r"\(B, ..., 2\), one for each edge, got \(2, 3\)"):
        path.argmax(torch.zeros(2, 3))
    with pytest.raises(ValueError, match="must have 2 batch items"):
        path.argmax(torch.zeros(4, 2))
    with pytest.raises(ValueError, match="forbid every path in batch item 1"):
        path.argmax(torch.tensor([[0, 0], [0, -math.inf]]))
    with pytest.raises(MemoryError, match="a grid of 1000000 by 1000000"):
        sl.ShortestPath.grid(10**6, 10**6)


def test_an_overflow_never_opens_a_closed_edge():
    grid, scores = sl.ShortestPath.grid(2, 3), torch.full((1, 7), 1e308, dtype=torch.float64)
    scores[0, 0] = -math.inf
    assert grid.argmax(scores).tolist() == [[0, 0, 1, 0, 0, 1, 1]]
    with pytest.raises(ValueError, match="epsilon times the costs must fit in torch.float32"):
        sl.direct_loss(torch.zeros(1, 7), torch.full((1, 7), 1e30), grid, epsilon=-1e9)


def test_padding_does_not_set_the_size_of_the_gradient():
    scores = sl.Chain.pack(torch.zeros(2, 2, 2))
    scores[0, 1], scores[1, 1] = -100, 1e30
    costs, chain = sl.Chain.pack(torch.tensor([[[1.0, 0], [0, 0]]] * 2)), sl.Chain(lengths=[1, 1])
    sl.direct_loss(scores.requires_grad_(), costs, chain, 0.0).backward()
    assert scores.grad[:, 0, 0, 0].tolist() == [0.5, 0.5]


def test_noise_does_not_favour_a_path_for_its_number_of_edges(g):
    path = sl.ShortestPath([(0, 9), *((node, node + 1) for node in range(9))], 0, 9)
    direct = sl.sample_perturbed(torch.zeros(1, 10), path, samples=5000, generator=g)[..., 0]
    assert direct.mean().item() == pytest.approx(0.5, abs=0.04)


def test_binary_draws_follow_the_sigmoid(g):
    scores, sigma = torch.tensor([[0, 1, -2, -math.inf, -1e9]] * 2), torch.tensor([1, 3.0])
    shares = sl.sample_perturbed(scores, sl.Binary(), sigma, 40_000, generator=g).mean(0)
    torch.testing.assert_close(shares, (scores / sigma[:, None]).sigmoid(), atol=0.01, rtol=0)


@pytest.mark.parametrize("lengths", [[3, 0], [3, 4], [3, 1.5], [3], [[3, 3]]])
def test_bad_lengths_are_refused(lengths):
    for use in (sl.Chain(lengths=lengths).argmax, lambda s: sl.k_best(s, sl.Chain(lengths), 2)):
        with pytest.raises(ValueError, match="lengths must hold 2 whole numbers from 1 to 3"):
            use(torch.zeros(2, 3, 3, 2))


def test_pack_takes_an_axis_of_score_sets(g):
    unary, pairs = torch.rand(2, 3, 4, 2, generator=g), torch.rand(1, 3, 1, 2, 2, generator=g)
    expected = torch.stack([sl.Chain.pack(unary[:, k], pairs[0, k, 0]) for k in range(3)], 1)
    assert torch.equal(sl.Chain.pack(unary, pairs), expected)
    for wrong in (pairs[0], pairs.expand(1, 3, 4, 2, 2), pairs[0, 0, 0, 0]):
        with pytest.raises(ValueError, match=r"pairwise must have shape \(2, 2\) or"):
            sl.Chain.pack(unary, wrong)


def top(sizes):
    def argmax(scores):
        assert len(scores) == len(sizes)
        return scores.argsort(-1, True).argsort(-1) < torch.tensor(sizes)[:, None]

    return argmax


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda sizes: sl.Matching(rows=sizes), (4, 4)),
        (lambda sizes: sl.Chain(lengths=sizes), (4, 3, 2)),
        (lambda sizes: sl.ShortestPath.grid(3, 3).between(sizes, 8), (12,)),
        (top, (5,)),
    ],
)
@pytest.mark.parametrize("epsilon", [None, -3.0])
def test_data_for_each_item_serves_all_its_score_sets(make, shape, epsilon, g):
    sets = torch.randn(2, 3, *shape, generator=g, requires_grad=True)
    costs, each, flat = torch.rand(2, *shape, generator=g), make([4, 1]), make([4] * 3 + [1] * 3)
    module, repeated = sl.OracleDirectLoss(each, 1.0, epsilon, 4), costs.repeat_interleave(3, 0)
    losses = [
        sl.direct_loss(sets.flatten(0, 1), repeated, flat, 1.0, epsilon, 4, generator=seeded(1)),
        sl.oracle_direct_loss(sets, costs, each, 1.0, epsilon, 4, relax=1, generator=seeded(1)),
        module(sets, costs, relax=1, generator=seeded(1)),
    ]
    expected, *results = [(loss, *torch.autograd.grad(loss, sets)) for loss in losses]
    assert expected[1].any()
    torch.testing.assert_close(results, [expected] * 2)
    if isinstance(each, sl.Structure):
        assert torch.equal(each.argmax(sets).flatten(0, 1), flat.argmax(sets.flatten(0, 1)))
        draws = sl.sample_perturbed(sets, each, samples=2, generator=seeded(1)).flatten(1, 2)
        alone = sl.sample_perturbed(sets.flatten(0, 1), flat, samples=2, generator=seeded(1))
        assert torch.equal(draws, alone)


def test_the_oracle_module_matches_its_function_and_names_the_input_at_fault(g):
    sets, costs, x = (torch.rand(s, generator=g) for s in [(4, 3, 5), (4, 5), (4, 3, 2)])
    module = sl.OracleDirectLoss(sl.TopK(2), sl.NoiseScale(2))
    losses = (
        module(sets, costs, x, generator=seeded(1)),
        sl.oracle_direct_loss(sets, costs, sl.TopK(2), module.sigma(x), generator=seeded(1)),
    )
    torch.testing.assert_close(
        *(torch.autograd.grad(one, [*module.parameters()]) for one in losses)
    )
    assert 0 < module.changed <= 1 / 3
    with pytest.raises(ValueError, match="epsilon must be negative"):
        module.epsilon = 1
    for value, message in [(math.nan, "NaN"), (-math.inf, "above -inf")]:
        sets[2, 1] = value
        with pytest.raises(ValueError, match=f"{message} in batch item 2$"):
            module(sets, costs, x)
