"""Undirected graphs, cycles and parallel edges, against networkx."""

import itertools
import pickle

import networkx as nx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spenlib as sl
from spenlib.randomness import seeded
from tests.structures.enumeration import assert_ranking, indicator, random_scores

SQUARE = [(0, 1), (0, 2), (1, 2), (1, 3), (2, 3)]
KINDS = [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph]


def simple_paths(graph, source, target):
    places = {edge: place for place, edge in enumerate(graph.edges)}
    places = {(head, tail, *key): place for (tail, head, *key), place in places.items()} | places
    found = nx.all_simple_edge_paths(graph, source, target)
    return torch.stack([indicator(len(graph.edges), map(places.get, path)) for path in found])


@pytest.mark.parametrize(
    ("edges", "directed", "cost"),
    [
        (nx.Graph(SQUARE), None, 3),
        (nx.Graph(SQUARE).edges, None, 3),
        (nx.MultiGraph(SQUARE).edges, None, 3),
        (nx.MultiGraph(SQUARE).edges(), None, 3),
        (SQUARE, False, 3),
        (nx.DiGraph(SQUARE), False, 3),
        (SQUARE, None, 11),
        (nx.MultiDiGraph(SQUARE), None, 11),
        (nx.DiGraph(SQUARE).edges, None, 11),
        (nx.Graph(SQUARE), True, 11),
    ],
)
def test_a_graph_keeps_its_kind_unless_told_otherwise(edges, directed, cost):
    path = pickle.loads(pickle.dumps(sl.ShortestPath(edges, 0, 3, directed=directed)))
    costs = torch.tensor([[10.0, 1, 1, 1, 10]])
    assert (path.argmax(-costs) * costs).sum() == cost


@pytest.mark.parametrize("kind", KINDS)
@given(
    st.lists(st.tuples(*[st.sampled_from("abcdef")] * 2), max_size=14),
    st.integers(1, 30),
    st.integers(0, 9999),
)
def test_the_best_and_the_k_best_agree_with_networkx(kind, extra, k, seed):
    graph, ends = kind([*extra, *itertools.pairwise("abcd")]), ["ad", "bd", "ac"]
    path = sl.ShortestPath(graph, *map(list, zip(*ends, strict=True)))
    scores = -random_scores((3, len(graph.edges)), seed).abs()
    stacks = [simple_paths(graph, *pair) for pair in ends]
    assert_ranking(path, scores, stacks, k)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
def test_a_large_map_agrees_with_networkx_in_any_units(unit, g):
    graph = nx.grid_2d_graph(14, 11)
    costs = unit * torch.rand(len(graph.edges), generator=g).double() ** 3
    nx.set_edge_attributes(graph, dict(zip(graph.edges, costs.tolist(), strict=True)), "time")
    routes = itertools.islice(nx.shortest_simple_paths(graph, (12, 9), (1, 2), "time"), 5)
    expected = [nx.path_weight(graph, route, "time") / unit for route in routes]
    path, scores = sl.ShortestPath(graph, (12, 9), (1, 2)), -costs.expand(1, 2, -1)
    assert (path.argmax(scores)[0] @ costs / unit).tolist() == pytest.approx([expected[0]] * 2)
    assert (-sl.k_best(scores[0], path, 5)[1][1] / unit).tolist() == pytest.approx(expected)
    assert -sl.k_best(scores, path, 2)[1][0, 1] / unit == pytest.approx(sum(expected[:2]))


def test_an_unavoidable_mask_leaves_the_rest_of_the_route_exact():
    path = sl.ShortestPath([(4, 0), *SQUARE], 4, 3, directed=False)
    scores = -torch.tensor([[1e9, 10, 1, 1, 1, 10]])
    assert path.argmax(scores).tolist() == [[1, 0, 1, 1, 1, 0]]
    assert sl.k_best(scores, path, 4)[0][0, ::3].tolist() == [
        [1, 0, 1, 1, 1, 0],
        [1, 1, 0, 1, 0, 1],
    ]


def test_a_negative_cost_is_refused_wherever_a_graph_has_cycles():
    path, scores = sl.ShortestPath(nx.Graph(SQUARE), 0, 3), torch.zeros(2, 5)
    scores[1, 2] = 0.1
    for use in (
        path.argmax,
        lambda s: sl.k_best(s, path, 2),
        lambda s: sl.sample_perturbed(s, path),
        lambda s: sl.direct_loss(s, s, path),
        lambda s: sl.direct_loss(s, s, Dijkstra()),
        lambda s: sl.oracle_direct_loss(torch.stack([-s, s], 1), s, path),
    ):
        with pytest.raises(ValueError, match="at most 0 .*pass -costs.* in batch item 1"):
            use(scores)
    with pytest.raises(ValueError, match="directed must be True, False or None, got 'no'"):
        sl.ShortestPath(SQUARE, 0, 3, directed="no")


class Dijkstra(sl.Structure):
    """A user's solver, which fails on a negative cost."""

    max_score = 0
    draw_noise = sl.ShortestPath(SQUARE, 0, 3).draw_noise

    def argmax(self, scores):
        assert (scores <= 0).all()
        routes = simple_paths(nx.Graph(SQUARE), 0, 3).to(scores)
        return routes[(scores @ routes.T).argmax(1)]


@pytest.mark.parametrize("epsilon", [None, -3.0, 3.0])
def test_a_users_dijkstra_gets_no_negative_cost(epsilon, g):
    scores = (-1 - torch.rand(16, 5, generator=g)).requires_grad_()
    costs, own = torch.randn(16, 5, generator=g), Dijkstra()
    sl.direct_loss(scores, costs, own, 1.0, epsilon, 3, generator=g).backward()
    assert scores.grad.any()
    sl.oracle_direct_loss(scores[:, None].expand(-1, 2, -1), costs, own.argmax, generator=g)
    draws = [
        sl.sample_perturbed(scores, one, 0.3, 5, generator=seeded(1))
        for one in (own, sl.ShortestPath(nx.Graph(SQUARE), 0, 3))
    ]
    assert torch.equal(*draws)
    with pytest.raises(TypeError, match="K best need a solver that takes scores of any size"):
        sl.k_best(scores, own, 2)


def test_a_road_that_noise_makes_free_is_still_blamed(g):
    scores = torch.tensor([[0.0, -3]], requires_grad=True)
    path, costs = sl.ShortestPath([(0, 1), (1, 0)], 0, 1, directed=False), torch.tensor([[1.0, 0]])
    sl.direct_loss(scores, costs, path, 0.1, -10.0, 50, generator=g).backward()
    torch.testing.assert_close(scores.grad, torch.tensor([[0.1, -0.1]]))


@pytest.mark.parametrize("linear", [True, False])
def test_training_finds_a_route_that_must_turn_back(linear, g):
    path = sl.ShortestPath.grid(3, 3, directed=False)
    snake = set(itertools.pairwise([0, 3, 6, 7, 4, 1, 2, 5, 8]))
    costs = torch.tensor([[1.0 if {edge, edge[::-1]} & snake else 9 for edge in path.edges]])
    loss = costs if linear else sl.AnyLoss(lambda y: (y * costs).amax(1), k=12)
    outputs = torch.zeros(1, 12, requires_grad=True)
    adam = torch.optim.Adam([outputs], 0.5)
    for _ in range(30):
        adam.zero_grad()
        sl.direct_loss(-outputs.exp(), loss, path, samples=4, generator=g).backward()
        adam.step()
    assert torch.equal(path.argmax(-outputs.exp()), (costs == 1).float())
