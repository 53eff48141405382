"""The randomized SPEN: K starts, an energy, and an optimizer that is trained with it."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor, nn

from spenlib.checks import check_finite, check_fits, check_tensor
from spenlib.continuous.adjoint import differentiable_end
from spenlib.continuous.domains import Box, Simplex
from spenlib.continuous.landscape import (
    Energy,
    Landscape,
    check_curvature,
    has_closed_form,
    landscape_of,
)
from spenlib.continuous.optimizers import GradientDescent, LineSearch
from spenlib.continuous.starts import Starts
from spenlib.oracle import Cost, as_targets, cost_table, oracle_cost, squared_distance


class RandomizedSPEN(nn.Module):
    """Predicts a set by descending an energy from K starts (Belanger and McCallum, 2017).

    Args:
        energy: Any callable from x (B, ...) and y (B, K, D) to energies (B, K). If it is a
            module, its parameters are trained.
        starts: :class:`UniformStarts`, :class:`StratifiedStarts` or :class:`LearnedStarts`.
        optimizer: :class:`GradientDescent` (the default), :class:`Langevin`, :class:`Leapfrog`
            or :class:`LineSearch`.
        domain: A :class:`Box` or :class:`Simplex` that holds every iterate; the optimizer then
            moves logits. For discrete labels, ``domain.round`` turns predictions into labels.
        encoder: A module run once on x, whose output the energy sees in place of x.
    """

    def __init__(
        self,
        energy: Energy,
        starts: nn.Module,
        optimizer: nn.Module | None = None,
        *,
        domain: Box | Simplex | None = None,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.energy, self.starts, self.domain, self.encoder = energy, starts, domain, encoder
        self.optimizer = GradientDescent() if optimizer is None else optimizer
        self._curvature_checked = False
        if domain is not None and isinstance(starts, Starts):
            corners = torch.arange(2.0, device=starts.region.scale.device)[:, None]
            if not domain.holds(starts.region.from_unit(corners.expand(2, starts.dim))).all():
                raise ValueError("the starts lie outside the domain: give them a region inside it")

    def _prepare(
        self, x: Tensor, generator: Generator | None, training: bool = True
    ) -> tuple[Landscape, Tensor]:
        """Return the landscape and the starts, in the coordinates that the optimizer moves."""
        check_tensor("x", x, floating=False)
        check_finite("x", x)
        if self.encoder is not None:
            x = self.encoder(x)
        start = self.starts(x, generator=generator)
        width = getattr(self.energy, "hidden", 1)
        size = start.shape[:2].numel() * width * start.itemsize
        check_fits(f"starts of shape {tuple(start.shape)} at width {width}", size, start.device)
        landscape = landscape_of(self.energy, x, start)
        training = (
            training and torch.is_grad_enabled() and not isinstance(self.optimizer, LineSearch)
        )
        if training and not self._curvature_checked:
            check_curvature(landscape, start)
            self._curvature_checked = True
        if self.domain is None:
            return landscape, start
        # A learned start that drifts to the edge keeps its gradient, so that it can come back.
        start = self.domain.interior(start.detach()) + (start - start.detach())
        return self.domain.pull_back(landscape, start), self.domain.unconstrain(start)

    def _output(self, y: Tensor) -> Tensor:
        return y if self.domain is None else self.domain.constrain(y)

    def _descend(self, landscape: Landscape, start: Tensor, generator: Generator | None) -> Tensor:
        return self._output(deque(self.optimizer(landscape, start, generator), maxlen=1)[0])

    def forward(
        self, x: Tensor, *, generator: Generator | None = None, trajectory: bool = False
    ) -> Tensor:
        """Predict K outputs for each input. In eval mode no graph is kept.

        Returns:
            Predictions (B, K, D) or, with `trajectory`, the starts and every iterate,
            (steps + 1, B, K, D).
        """
        with torch.set_grad_enabled(self.training and torch.is_grad_enabled()):
            landscape, start = self._prepare(x, generator, training=False)
            if trajectory:
                path = [start, *self.optimizer(landscape, start, generator)]
                return self._output(torch.stack(path))
            return self._descend(landscape, start, generator)

    def loss(
        self,
        x: Tensor,
        y: Tensor,
        *,
        generator: Generator | None = None,
        cost: Cost = squared_distance,
        **options: Any,
    ) -> Tensor:
        """Return the Oracle-K cost of one set of predictions for each input.

        Args:
            x: Inputs, (B, ...).
            y: Targets, (B, D) or (B, M, D).
            generator: The source of the starts and of any other noise.
            cost: The cost of one prediction.
            **options: The training aids of :func:`oracle_cost`.
        """
        landscape, start = self._prepare(x, generator)
        y = as_targets(y, start)
        if 2 * y.shape[1] > start.shape[1] or any(options.values()):
            return oracle_cost(self._descend(landscape, start, generator), y, cost=cost, **options)
        winners = self._chosen(
            landscape, start, lambda ends: cost_table(ends, y, cost).argmin(-1), generator
        )
        return oracle_cost(winners.flatten(0, 1)[:, None], y.flatten(0, 1), cost=cost, **options)

    def select(
        self, x: Tensor, choose: Callable[[Tensor], Tensor], *, generator: Generator | None = None
    ) -> Tensor:
        """Return M of each input's K predictions, for a loss that depends on those alone.

        With a built-in energy and gradient descent, only the chosen starts are back-propagated.
        That is exact for first derivatives; for higher ones, index the result of :meth:`forward`.

        Args:
            x: Inputs, (B, ...).
            choose: Maps detached predictions (B, K, D) to indices (B, M).
            generator: The source of the starts and of any other noise.
        """
        return self._chosen(*self._prepare(x, generator), choose, generator)

    def _chosen(
        self,
        landscape: Landscape,
        start: Tensor,
        choose: Callable[[Tensor], Tensor],
        generator: Generator | None,
    ) -> Tensor:
        items = torch.arange(len(start), device=start.device)[:, None]

        def indices(ends: Tensor) -> Tensor:
            chosen = choose(ends.detach())
            if chosen.ndim != 2 or len(chosen) != len(ends):
                raise ValueError(
                    f"choose must return shape ({len(ends)}, M), got {tuple(chosen.shape)}"
                )
            return chosen

        # Running the chosen starts a second time needs parts that are known to repeat themselves.
        descent = self.optimizer
        if not (
            type(descent) is GradientDescent
            and has_closed_form(self.energy)
            and torch.is_grad_enabled()
        ):
            ends = self._descend(landscape, start, generator)
            return ends[items, indices(ends)]
        with torch.inference_mode():
            path = [start.detach(), *descent(landscape, start)]
        with torch.no_grad():
            chosen = indices(self._output(path[-1]))
        start = start[items, chosen]
        if landscape.expansion is None or descent.momentum:
            return self._descend(landscape, start, generator)
        visited = torch.stack(path).permute(1, 2, 0, 3)[items, chosen]
        return differentiable_end(landscape.expansion, start, visited, descent.step_sizes(start))
