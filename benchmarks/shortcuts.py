"""What each unusual route in the library earns: the same work with it, and without."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks import end_to_end, hmc
from benchmarks.harness import Work, alternate
from spenlib.energies import landscape
from spenlib.training import compiling


def _through_torch_compile(graph: Any, inputs: Any, options: Any) -> Any:
    return torch.compile(graph.forward, fullgraph=True, dynamic=False, options=options)


def _without(work: Work, *patches: Any) -> Work:
    """Return `work` with the patches in place, and with graphs of its own."""
    own_graphs: Any = mock.patch.object(compiling, "_GRAPHS", {})

    def patched() -> None:
        with contextlib.ExitStack() as stack:
            for patch in (own_graphs, *patches):
                stack.enter_context(patch)
            work()

    return patched


def _leaving_out(*operations: Any) -> Any:
    """Return a patch under which the compiler gets these operations as they are written."""
    rules = compiling.DECOMPOSITIONS.items()
    kept = {one: rule for one, rule in rules if one.overloadpacket not in operations}
    return mock.patch.object(compiling, "DECOMPOSITIONS", kept)


def rows() -> Iterator[dict[str, object]]:
    """Yield how many times longer some work takes without each shortcut."""
    table_1, gmm = ("softplus", 32, 8, 32, 10, 25, 500), ("gmm", 32, 8, 0, 10, 25, 2000)
    mixture, aten = end_to_end.case(*gmm)[0]["compiled"], torch.ops.aten
    cases = [
        (
            "large products as convolutions",
            "eager HMC, large",
            hmc.case("relu", 128, 25, 64)[0]["eager"],
            mock.patch.object(landscape, "LARGE", float("inf")),
        ),
        (
            "thin products as sums",
            "compiled step, Table 1",
            end_to_end.case(*table_1)[0]["compiled"],
            _leaving_out(aten.mm, aten.bmm, aten.addmm, aten.baddbmm),
        ),
        (
            "the batch last in memory",
            "compiled step, Table 1, GMM",
            mixture,
            _leaving_out(aten.clone, aten.sub),
        ),
        (
            "the backend without torch.compile",
            "compiled step, Table 1, GMM",
            mixture,
            mock.patch("torch._inductor.compile", _through_torch_compile),
        ),
    ]
    for shortcut, name, work, patch in cases:
        sides = {"with": _without(work), "without": _without(work, patch)}
        for side in sides.values():
            side()
        ratios = [b / a for a, b in zip(*alternate(sides).values(), strict=True)]
        yield {"shortcut": shortcut, "work": name, "ratio": statistics.median(ratios)}
