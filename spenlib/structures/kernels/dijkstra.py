"""The best path through any graph whose scores are at most zero, by Dijkstra's algorithm.

The frontier is a binary heap in two arrays, ``keys`` and ``nodes``. Its root is at 1, and the
children of i are at 2i and 2i + 1. Numba's ``heapq`` takes twice as long.
"""

from typing import Any

import numpy as np

from spenlib.structures.kernels import compiled


@compiled
def _push(keys: np.ndarray, nodes: np.ndarray, place: int, key: float, node: int) -> None:
    """Fill the empty `place` of the heap, moving its ancestors down as far as needed."""
    while place > 1 and keys[place // 2] > key:
        keys[place], nodes[place] = keys[place // 2], nodes[place // 2]
        place //= 2
    keys[place], nodes[place] = key, node


@compiled
def _pop(keys: np.ndarray, nodes: np.ndarray, size: int) -> None:
    """Remove the root of a heap of `size` entries: the gap sinks, and the last entry fills it."""
    place = 1
    while 2 * place < size:
        child = 2 * place + (keys[2 * place + 1] < keys[2 * place])
        keys[place], nodes[place], place = keys[child], nodes[child], child
    _push(keys, nodes, place, keys[size], nodes[size])


@compiled
def solve_routes(
    scores: np.ndarray, graph: Any, ends: np.ndarray, solutions: np.ndarray, first: int, stride: int
) -> int:
    """Do as ``paths.solve_paths``, on a graph that may have cycles. Sums are doubles."""
    starts, tails, heads, entries = graph
    distances, arrivals = np.empty(len(starts) - 1), np.empty(len(starts) - 1, np.uint32)
    keys, nodes = np.empty(len(heads) + 2), np.empty(len(heads) + 2, np.uint32)
    for item in range(first, scores.shape[1], stride):
        source, target = ends[item]
        for repeat in range(len(scores)):
            row, size = scores[repeat, item], 1
            distances[:], distances[source], keys[1], nodes[1] = np.inf, 0.0, 0.0, source
            while size and nodes[1] != target:
                distance, node = keys[1], nodes[1]
                _pop(keys, nodes, size)
                size -= 1
                if distance > distances[node]:
                    continue
                for edge in range(starts[node], starts[node + 1]):
                    # With no negative cost, each edge is pushed at most once, so the heap fits.
                    head, further = heads[edge], distance - min(row[entries[edge]], 0)
                    if further < distances[head]:
                        distances[head], arrivals[head], size = further, edge, size + 1
                        _push(keys, nodes, size, further, head)
            if not size:
                return item
            node = target
            while node != source:
                solutions[repeat, item, entries[arrivals[node]]] = 1
                node = tails[arrivals[node]]
    return int(scores.shape[1])
