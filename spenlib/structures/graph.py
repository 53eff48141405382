"""Graphs whose paths are a structure's solutions, and the K best paths of any of them."""

from typing import NamedTuple

import numpy as np

from spenlib.checks import check_fits

BYTES_A_ONE = 40
"""What each one of a ranked solution takes on its way to the result, in positions and scores."""


class Ranking(NamedTuple):
    """The K best solutions for each of P parts of each batch item.

    `entries` (B, P, K, L) holds the flat positions of a solution's ones within its part, padded
    with the part's size. `behind` (B, P, K) is its score's distance below the best, and infinite
    past the last solution.
    """

    entries: np.ndarray
    behind: np.ndarray


class Graph(NamedTuple):
    """Edges sorted by their tails. If there is no cycle, each leads to a higher number.

    The edges out of node v are ``starts[v]:starts[v + 1]``. An edge's entry is the position of its
    score, or the number of scores if it has none.
    """

    starts: np.ndarray
    tails: np.ndarray
    heads: np.ndarray
    entries: np.ndarray


def connect(*groups: tuple[np.ndarray | int, np.ndarray | int, np.ndarray | int]) -> Graph:
    """Make a graph from groups of edges, each as tails, heads and entries that broadcast."""
    edges = np.hstack([np.reshape(np.broadcast_arrays(*group), (3, -1)) for group in groups])
    # Numba tests signed indices for counting from the end, which would slow its inner loops.
    tails, heads, entries = np.take(edges, edges[0].argsort(kind="stable"), 1).astype(np.uint32)
    starts = tails.searchsorted(np.arange(edges[:2].max(initial=0) + 2))
    return Graph(starts, tails, heads, entries)


def rank_paths(
    scores: np.ndarray, graph: Graph, k: int, longest: int, ends: np.ndarray | None = None
) -> Ranking:
    """Rank the paths of at most `longest` edges in an acyclic graph, under `scores` (B, P, N).

    `ends` (B, 2) holds each item's source and target, by default the first node and the last.
    """
    from spenlib.structures.kernels import paths

    batch, parts, size = scores.shape
    check_fits(
        f"k={k} solutions for each of {batch} items", batch * parts * k * longest * BYTES_A_ONE
    )
    ends = np.tile([0, len(graph.starts) - 2], (batch, 1)) if ends is None else ends
    edges, behind = np.full((batch * parts, k, longest), -1), np.full((batch * parts, k), np.inf)
    paths.rank_paths(scores.reshape(-1, size), tuple(graph), ends.repeat(parts, 0), edges, behind)
    entries = np.append(graph.entries.astype(np.int64), size)[edges]
    return Ranking(entries.reshape(batch, parts, k, longest), behind.reshape(batch, parts, k))


def _without_parallels(graph: Graph, size: int) -> Graph:
    """Split each edge with an earlier one's ends at a new node. There are `size` scores."""
    starts, tails, heads, entries = graph
    repeats = np.ones(len(tails), bool)
    repeats[np.unique([tails, heads], axis=1, return_index=True)[1]] = False
    middles = len(starts) - 2 + repeats.cumsum()
    first_halves = tails, np.where(repeats, middles, heads), entries
    return connect(first_halves, (middles[repeats], heads[repeats], size))


def rank_routes(scores: np.ndarray, graph: Graph, k: int, ends: np.ndarray) -> Ranking:
    """Rank the paths that visit no node twice, under `scores` (B, P, N) of at most zero.

    This is Yen's algorithm, from SciPy, which knows an edge only by its ends.
    """
    from scipy.sparse import csgraph, csr_array

    batch, parts, size = scores.shape
    starts, tails, heads, entries = (a.astype(np.int32) for a in _without_parallels(graph, size))
    nodes = len(starts) - 1
    found, behind = np.full((batch, parts, k, nodes), size), np.full((batch, parts, k), np.inf)
    for item, part in np.ndindex(batch, parts):
        costs = np.append(-scores[item, part], np.float64(0))[entries]
        matrix = csr_array((costs, heads, starts), (nodes, nodes))
        totals, previous = csgraph.yen(matrix, *ends[item], k, return_predecessors=True)
        ranks, edges = np.nonzero(previous[:, heads] == tails)
        found[item, part, ranks, heads[edges]] = entries[edges]
        behind[item, part, : len(totals)] = totals - totals[:1]
    return Ranking(found, behind)
