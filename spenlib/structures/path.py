"""Paths through a graph."""

import copy
import graphlib
import reprlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor

from spenlib.checks import check_count, check_fits
from spenlib.structures.graph import Ranking, connect, rank_paths, rank_routes
from spenlib.structures.host import on_host, solve_on_host
from spenlib.structures.structure import Structure

# What Python's own objects take while the graph is sorted, as measured on grids.
_BYTES_AN_EDGE = 400


def _plain(value: Any) -> Any:
    """Turn tensors, arrays and tables into Python's numbers and lists. Tensors hash by identity."""
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    return value.tolist() if hasattr(value, "tolist") else value


def _read_edges(edges: Any) -> tuple[list[tuple[Hashable, Hashable]], bool]:
    """Return the pairs of nodes, and whether they came from a graph that is undirected."""
    view = getattr(edges, "edges", edges)
    try:
        # Calling a multigraph's edges leaves out their keys.
        listed = _plain(view() if callable(view) else view)
        pairs = [(_plain(tail), _plain(head)) for tail, head in listed]
        hash(tuple(pairs))
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        came = f"shape {tuple(edges.shape)}" if hasattr(edges, "shape") else reprlib.repr(edges)
        raise ValueError(f"edges must be one or more pairs (from, to), shape (E, 2), got {came}")
    # An undirected graph, or a view of its edges, lists a pair one way but also holds the other.
    back = next(((head, tail) for tail, head in pairs if head != tail), pairs[0])
    return pairs, not isinstance(listed, Sequence) and back in listed and back not in pairs


def _levels(edges: list[tuple[Hashable, Hashable]]) -> list[tuple[Hashable, ...]]:
    """Group the nodes so that every edge leads to a later group. With a cycle there are none."""
    sorter: graphlib.TopologicalSorter[Hashable] = graphlib.TopologicalSorter()
    for tail, head in edges:
        sorter.add(head, tail)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return []
    levels = []
    while ready := sorter.get_ready():
        levels.append(ready)
        sorter.done(*ready)
    return levels


def _read_nodes(name: str, given: Any, numbers: dict[Hashable, int]) -> np.ndarray:
    """Return the number of one node, or those of one node for each batch item."""
    given = _plain(given)
    several = isinstance(given, list | range) or (isinstance(given, tuple) and given not in numbers)
    nodes = [_plain(node) for node in given] if several else [given]
    if not nodes or not all(isinstance(node, Hashable) and node in numbers for node in nodes):
        raise ValueError(
            f"{name} must be a node of edges, or one for each batch item, got {reprlib.repr(given)}"
        )
    return np.array([numbers[node] for node in nodes])


class ShortestPath(Structure):
    """The best path from `source` to `target`, with a score for each edge, (B, ..., E).

    Scores are maximised, as everywhere, so **the shortest path under costs is**
    ``argmax(-costs)``. A path visits no node twice, and a score of -inf closes its edge. The noise
    is Gumbel less its mean, which would favour paths with more edges. The solvers run on the CPU,
    whatever the scores' device.

    On a directed graph with no cycle, costs may have either sign. On any other, **costs must be
    zero or more**, so a network's scores should be such as ``-softplus(outputs)``. There the
    solvers are Dijkstra's and Yen's, and a cost that noise or a loss makes negative counts as zero:
    see :attr:`Structure.max_score`.

    Args:
        edges: A graph from networkx, or E pairs (from, to) as a list, an array, a tensor or a
            table. Scores are in the order of the pairs, or of ``graph.edges``. Nodes may be
            numbers or other hashable names. Edges may be parallel, form cycles or be on no path.
        source: The node to start from, or a list with one for each batch item.
        target: The node to end at, or such a list.
        directed: If false, each edge may be used either way, for the same score. By default a
            graph is taken as it is, and pairs are directed.
    """

    axes = "B, ..., E"
    takes_doubles = True

    def __init__(
        self, edges: Iterable[Any], source: Any, target: Any, *, directed: bool | None = None
    ) -> None:
        from scipy.sparse import coo_array, csgraph

        if directed not in (None, True, False):
            raise ValueError(f"directed must be True, False or None, got {directed!r}")
        self.edges, undirected = _read_edges(edges)
        arcs = self.edges
        if undirected if directed is None else not directed:
            arcs = arcs + [(head, tail) for tail, head in arcs]
        levels = _levels(arcs)
        self._nodes = list(dict.fromkeys(node for group in levels or arcs for node in group))
        self._numbers = numbers = {node: number for number, node in enumerate(self._nodes)}
        tails, heads = np.array([(numbers[tail], numbers[head]) for tail, head in arcs]).T
        self._graph = connect((tails, heads, np.arange(len(arcs)) % len(self.edges)))
        self._longest = len(levels or numbers) - 1
        if not levels:
            self.max_score = 0.0
        matrix = coo_array((np.ones(len(arcs)), (tails, heads)), (len(numbers), len(numbers)))
        _, self._components = csgraph.connected_components(matrix, connection="strong")
        self._set_ends(source, target)

    def between(self, source: Any, target: Any) -> Self:
        """Return the same graph with other ends, such as those of the next batch's trips."""
        other = copy.copy(self)
        other._set_ends(source, target)
        return other

    @property
    def _kernel(self) -> Callable[..., int]:
        from spenlib.structures.kernels import dijkstra, paths

        return dijkstra.solve_routes if self.max_score <= 0 else paths.solve_paths

    def _set_ends(self, source: Any, target: Any) -> None:
        nodes, numbers = self._nodes, self._numbers
        ends = _read_nodes("source", source, numbers), _read_nodes("target", target, numbers)
        if len({len(end) for end in ends} - {1}) > 1:
            raise ValueError(
                f"source and target must name equally many nodes, got {len(ends[0])} and "
                f"{len(ends[1])}"
            )
        self._ends = np.stack(np.broadcast_arrays(*ends), 1)
        for item, (start, end) in enumerate(self._ends):
            where = f" in batch item {item}" if len(self._ends) > 1 else ""
            if start == end:
                raise ValueError(f"source and target must differ, got {nodes[end]!r} twice{where}")
            if self.max_score <= 0 and self._components[start] == self._components[end]:
                continue  # Each of the two leads to the other, so no search is needed.
            free = np.zeros((1, 1, len(self.edges)), np.float32)
            if not self._kernel(free, tuple(self._graph), self._ends[item:], free.copy(), 0, 1):
                raise ValueError(
                    f"target {nodes[end]!r} is unreachable: no path of edges leads to it from "
                    f"source {nodes[start]!r}{where}"
                )

    @classmethod
    def grid(cls, rows: int, columns: int, *, directed: bool = True) -> Self:
        """Cross a grid of nodes from its top left to its bottom right, moving right or down.

        Node ``i * columns + j`` is in row i and column j. Each row's edges to the right come before
        its edges down, as in PyEPO, and the attribute ``edges`` lists them. With
        ``directed=False`` a path may also move left and up.
        """
        size = check_count("rows", rows) * check_count("columns", columns)
        if size < 2:
            raise ValueError("rows and columns must give at least two nodes, got 1 and 1")
        check_fits(f"a grid of {rows} by {columns} nodes", 2 * size * _BYTES_AN_EDGE)
        edges = []
        for first in range(0, size, columns):
            row = range(first, first + columns)
            edges += [(node, node + 1) for node in row[:-1]]
            edges += [(node, node + columns) for node in row if node + columns < size]
        return cls(edges, 0, size - 1, directed=directed)

    def check(self, scores: Tensor) -> None:
        """Also require a score for each edge, and an item for each source and target."""
        super().check(scores)
        if scores.shape[-1] != len(self.edges):
            raise ValueError(
                f"scores must have shape (B, ..., {len(self.edges)}), one for each edge, "
                f"got {tuple(scores.shape)}"
            )
        if len(self._ends) not in (1, len(scores)):
            raise ValueError(
                f"scores must have {len(self._ends)} batch items, one for each source and target, "
                f"got {len(scores)}"
            )

    def most_ones(self, shape: torch.Size) -> int:
        """Bound the number of edges in a path."""
        return self._longest

    def draw_noise(self, shape: Sequence[int], like: Tensor, generator: Generator | None) -> Tensor:
        """Draw Gumbel noise with a mean of zero."""
        return super().draw_noise(shape, like, generator).sub_(np.euler_gamma)

    def _each(self, batch: int) -> np.ndarray:
        return self._ends.repeat(batch // len(self._ends), 0)

    def solve(self, scores: Tensor) -> Tensor:
        """Mark the edges of the best path."""
        ends = self._each(scores.shape[1])
        return solve_on_host(self._kernel, scores, 1, "path", tuple(self._graph), ends)

    def rank_solutions(self, scores: Tensor, k: int) -> Ranking:
        """Rank the paths."""
        values = on_host(scores).reshape(len(scores), -1, len(self.edges))
        if self.max_score <= 0:
            return rank_routes(values, self._graph, k, self._each(len(scores)))
        return rank_paths(values, self._graph, k, self._longest, self._each(len(scores)))
