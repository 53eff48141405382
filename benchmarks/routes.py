"""The shortest routes of a batch of trips on a map of 10,000 nodes, each with its own costs."""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from scipy.sparse import csgraph, csr_array
from scipy.spatial import Delaunay
from torch import Tensor

import spenlib as sl
from benchmarks.harness import Case

SIDE = 100


def _roads(kind: str, random: np.random.Generator) -> np.ndarray:
    """Return the two-way roads (E, 2) of a square "grid", or those between random points."""
    if kind == "grid":
        return np.array(sl.ShortestPath.grid(SIDE, SIDE).edges)
    triangles = Delaunay(random.random((SIDE**2, 2))).simplices
    return np.unique(np.sort(triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)), axis=0)


@numba.njit(nogil=True)
def _walk_back(previous: np.ndarray, node: int, matrix: tuple, route: np.ndarray) -> None:
    starts, heads, roads = matrix
    while previous[node] >= 0:
        edge = starts[previous[node]]
        while heads[edge] != node:
            edge += 1
        route[roads[edge]], node = 1, previous[node]


def case(kind: str, trips: str, batch: int) -> Case:
    """``argmax`` between "random" nodes or opposite corners, beside a loop over SciPy's Dijkstra.

    Both sides prepare the graph once, and give a 0/1 tensor over the roads.
    """
    random = np.random.default_rng(0)
    edges = _roads(kind, random)
    costs = torch.from_numpy(0.1 + random.random((batch, len(edges)), np.float32))
    ends = random.choice(SIDE**2, (2, batch), replace=False)
    if trips != "random":
        ends[0], ends[1] = 0, SIDE**2 - 1
    town = sl.ShortestPath(edges, 0, 1, directed=False)
    both_ways = tuple(np.r_[edges, edges[:, ::-1]].T.astype(np.int32))
    layout = csr_array((np.tile(np.arange(len(edges)), 2), both_ways))
    starts, heads, roads = matrix = layout.indptr, layout.indices, layout.data

    def solve(items: range, routes: np.ndarray) -> None:
        graph = csr_array((np.empty(len(roads)), heads, starts))
        for item in items:
            graph.data[:] = costs.numpy()[item].take(roads)
            _, previous = csgraph.dijkstra(graph, indices=ends[0, item], return_predecessors=True)
            _walk_back(previous, ends[1, item], matrix, routes[item])

    def loop() -> Tensor:
        routes = np.zeros(costs.shape, np.float32)
        solve(range(batch), routes)
        return torch.from_numpy(routes)

    def threaded() -> Tensor:
        routes, threads = np.zeros(costs.shape, np.float32), torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            list(
                pool.map(lambda first: solve(range(first, batch, threads), routes), range(threads))
            )
        return torch.from_numpy(routes)

    def ours() -> Tensor:
        return town.between(*ends).argmax(-costs)

    def check() -> None:
        for side in (ours, threaded):
            torch.testing.assert_close(side(), loop())

    return {"argmax": ours}, {"SciPy loop": loop, "SciPy on threads": threaded}, check
