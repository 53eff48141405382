"""The randomized SPEN: K starts, an energy, and an optimizer that is trained with it."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Generator, Tensor, nn

from spenlib.checks import (
    autocasting,
    check_count,
    check_finite,
    check_fits,
    check_inputs,
    check_items,
    check_number,
    check_tensor,
    has_values,
    on_gradient,
    widen,
)
from spenlib.descent.constraints import Constraint
from spenlib.descent.coordinates import Coordinates, coordinates_for
from spenlib.descent.optimizers import GradientDescent, LineSearch, MirrorDescent, Unrolled
from spenlib.descent.ranking import ranking_loss
from spenlib.descent.search import Effort, search
from spenlib.descent.starts import LearnedStarts, Starts
from spenlib.energies.autodiff import check_curvature
from spenlib.energies.domains import Box, Domain, Periodic, Simplex
from spenlib.energies.landscape import (
    ClosedFormEnergy,
    Energy,
    Landscape,
    check_pair,
    is_built_in,
    is_unchanged,
    regions_in,
)
from spenlib.energies.regions import Region
from spenlib.oracle import Cost, as_targets, cost_table, is_on, oracle_cost, squared_distance
from spenlib.randomness import seeded

Choose = Callable[[Tensor], Tensor]
# The ranking term's default weight is K, up to this. On queens with K = 8, weights from 4 to 16 do
# alike. With K = 1 and noisy labels, a weight of 8 nearly doubled the cost of the first answer.
_MOST_RANKING = 8


class _Descent(NamedTuple):
    """A landscape and its starts, in coordinates whose method `place` leads back to outputs.

    With a domain, `over_outputs` is the same landscape as a function of the outputs themselves.
    """

    coordinates: Region | Coordinates
    landscape: Landscape
    start: Tensor
    over_outputs: Any = None


class RandomizedSPEN(nn.Module):
    """Predicts a set by descending an energy from K starts (Belanger and McCallum, 2017).

    The model learns and descends in the units of one *region*, so outputs may have any scale and
    offset. It is the region of the energy or of the starts, if either has one. Otherwise it is the
    domain, or else the box within two standard deviations of the mean of the first targets. When
    training begins, every part that has no region takes that one for good. So does a built-in
    energy inside a module of your own. Until then, no part is changed.

    With over 16 axes, nearly all of a box is far from every target. A fitted region then draws its
    starts along the targets' eight leading principal axes. A given region or a domain does not, so
    for many continuous axes give neither, and clamp the predictions if they have limits.

    Training begins in :func:`train`, at the first :meth:`loss` or :meth:`select` with gradients
    on, or when a prediction is first back-propagated. The last two show no targets, so a model
    with no region then keeps the unit box.

    Args:
        energy: Any callable from x (B, ...) and y (B, K, D) to energies (B, K). If it is a
            module, its parameters are trained.
        starts: :class:`UniformStarts`, :class:`StratifiedStarts` or :class:`LearnedStarts`.
        optimizer: :class:`GradientDescent` (the default), :class:`Langevin`, :class:`Leapfrog`,
            :class:`LineSearch`, :class:`GaussNewton` or, for labels, :class:`MirrorDescent`.
        domain: A :class:`Box` or :class:`Simplex` that holds every iterate; the optimizer then
            moves logits or, if it is :class:`GaussNewton`, slides along the walls. For discrete
            labels, ``domain.round`` turns predictions into labels. For angles, :class:`Periodic`.
        encoder: A module run once on x, whose output the energy sees in place of x. With one,
            x may also be a tuple or a dictionary of tensors.
    """

    has_begun = _checked = False

    def __init__(
        self,
        energy: Energy,
        starts: nn.Module,
        optimizer: nn.Module | None = None,
        *,
        domain: Domain | None = None,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.energy, self.starts, self.domain, self.encoder = energy, starts, domain, encoder
        self.optimizer = GradientDescent() if optimizer is None else optimizer
        if isinstance(optimizer, MirrorDescent):
            self._label_domain("MirrorDescent")
        if isinstance(starts, Starts) and isinstance(self.optimizer, Unrolled):
            self.optimizer.units.with_room_for(starts.dim)
        if domain is not None and isinstance(starts, Starts):
            domain.check_dim(starts.dim)
            if starts.region.fixed and not self._allows(starts.region):
                raise ValueError("the starts lie outside the domain: give them a region inside it")
        if self.region and self._starts_wait() and not isinstance(starts, LearnedStarts):
            self._place_starts(self.region)

    def forward(
        self,
        x: Any,
        *,
        start: Tensor | None = None,
        constraint: Constraint | None = None,
        generator: Generator | None = None,
        trajectory: bool = False,
    ) -> Tensor:
        """Predict K outputs for each input. In eval mode no graph is kept.

        Args:
            x: Inputs, (B, ...).
            start: Points (B, any K, D) to use in place of the model's own starts.
            constraint: Maps x and y (B, K, D) to violations (B, K, C) in any units, which are zero
                where y is allowed: ``y[..., :1] - 2`` fixes an axis, and ``(y - 2).relu()`` caps
                them all. Every step is projected onto it. A warning counts any predictions near
                which no allowed point was found.
            generator: The source of the starts and of any other noise.
            trajectory: Whether to return every iterate.

        Returns:
            Predictions (B, K, D) or, with `trajectory`, the starts and every iterate,
            (steps + 1, B, K, D).
        """
        with torch.set_grad_enabled(self.training and torch.is_grad_enabled()):
            coordinates, landscape, start, _ = self._prepare(x, generator, start, constraint)
            steps = self.optimizer(landscape, start, generator)
            path = [start, *steps] if trajectory else list(deque(steps, maxlen=1))
            if constraint is not None and isinstance(coordinates, Coordinates):
                path[-1] = coordinates.finish(landscape.projection, constraint, x, path[-1])
            predictions = coordinates.place(torch.stack(path) if trajectory else path[0])
        if not self.has_begun:
            on_gradient(predictions, lambda: self.fix_region(None))
        return predictions

    def loss(
        self,
        x: Any,
        y: Tensor,
        *,
        generator: Generator | None = None,
        cost: Cost | None = None,
        ranking: float | None = None,
        **options: Any,
    ) -> Tensor:
        """Return the Oracle-K cost of one set of predictions for each input.

        On labels, and in training mode, a term is added that teaches the energy to rank. It is the
        cross-entropy of the target against the model's own wrong, rounded predictions, with -E as
        their logits. :meth:`search` relies on it.

        Args:
            x: Inputs, (B, ...).
            y: Targets, (B, D) or (B, M, D).
            generator: The source of the starts and of any other noise.
            cost: The cost of one prediction. By default, squared distance within the domain.
            ranking: The weight of that term. In a :class:`Simplex` or with :class:`MirrorDescent`
                it is K by default, but at most 8, and otherwise 0. Targets that are not corners of
                the domain are left out of it. On noisy labels it can raise the cost a little.
            **options: The training aids of :func:`oracle_cost`.

        Warns:
            UserWarning: At the first call, the region is far from the targets or far too wide.
        """
        if torch.is_grad_enabled():
            self.fix_region(y)
        descent = self._prepare(x, generator)
        y = as_targets(y, descent.start)
        periodic = self.domain.cost if isinstance(self.domain, Periodic) else None
        cost = cost or periodic or squared_distance
        self._check_once(descent, None if periodic else y, cost)
        if isinstance(self.optimizer, MirrorDescent):
            self._label_domain("MirrorDescent").check_labels(y)
        ranking = self._ranking_weight(ranking, descent.start.shape[1])
        if is_on(ranking):
            domain, ends = self._label_domain("ranking"), self._ends(descent, generator)
            term = ranking_loss(descent.over_outputs, domain, ends, y, cost)
            return oracle_cost(ends, y, cost=cost, **options) + ranking * term
        few_targets = 2 * y.shape[1] <= descent.start.shape[1]
        if not few_targets or any(map(is_on, options.values())):
            return oracle_cost(self._ends(descent, generator), y, cost=cost, **options)
        # The same loss, sooner: only each target's closest prediction needs back-propagating.
        best = self._chosen(descent, lambda ends: cost_table(ends, y, cost).argmin(-1), generator)
        return oracle_cost(best.flatten(0, 1)[:, None], y.flatten(0, 1), cost=cost, **options)

    def select(self, x: Any, choose: Choose, *, generator: Generator | None = None) -> Tensor:
        """Return M of each input's K predictions, for a loss that depends on those alone.

        With a built-in energy and gradient descent, only the chosen starts are back-propagated.

        Args:
            x: Inputs, (B, ...).
            choose: Maps detached predictions (B, K, D) to indices (B, M).
            generator: The source of the starts and of any other noise.
        """

        def checked(ends: Tensor) -> Tensor:
            chosen = choose(ends)
            if chosen.ndim != 2 or len(chosen) != len(ends):
                raise ValueError(
                    f"choose must return shape ({len(ends)}, M), got {tuple(chosen.shape)}"
                )
            return chosen.long()

        if torch.is_grad_enabled():
            self.fix_region(None)
        descent = self._prepare(x, generator)
        self._check_once(descent)
        return self._chosen(descent, checked, generator)

    @torch.no_grad()
    def search(
        self,
        x: Any,
        k: int,
        *,
        starts: int = 128,
        steps: int = 200,
        dim: int | None = None,
        compile: bool = False,
        generator: Generator | None = None,
        progress: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Return the `k` distinct answers of lowest energy that a search finds, lowest first.

        Answers are corners of the domain: one-hot labels in a :class:`Simplex`, and binary ones in
        a :class:`Box`. The model descends from uniform starts, rounds the ends, and anneals each on
        the same energy, at temperatures that follow the energy's own scale. Last, it tries the
        neighbours of the best. The energy needs a finite gradient at the corners, and the moves are
        best for a quadratic one. Memory does not grow with the effort.

        The search is not exhaustive, and it does not know which answers are right. After training,
        right ones have nearly the same energy, and near misses follow after a jump.

        Args:
            x: Inputs, (B, ...).
            k: The most answers for each input.
            starts: The least number of descents for each input. More find more answers.
            steps: Steps of annealing after each descent. More solve harder problems.
            dim: The size D of an output, if the energy takes others than it was trained on.
            compile: Whether to run the annealing as a compiled graph, as in :func:`train`.
            generator: The source of all randomness.
            progress: Whether to show a progress bar.

        Returns:
            The answers (B, k, D) and their energies (B, k), with no gradient. Past the last answer
            found for an input they are zeros and inf.
        """
        domain, features = self._label_domain("search"), self._encode(x)
        like = self._draw(features[:1], seeded(0))[0, 0]
        like = like.new_zeros(len(like) if dim is None else check_count("dim", dim))
        domain.check_dim(len(like))
        effort = Effort(check_count("starts", starts), check_count("steps", steps, 0), compile)

        def descend(piece: Tensor, start: Tensor) -> tuple[Tensor, Landscape]:
            try:
                descent = self._descent(piece, start)
                landscape = descent.over_outputs
                if not is_built_in(self.energy):  # A subclass may have replaced the other fields.
                    landscape = landscape._replace(sparse=None)
                return self._ends(descent, generator), landscape
            except Exception as error:
                error.add_note(f"The outputs have size {len(like)}. For another size, pass dim.")
                raise

        return search(descend, domain, features, like, k, effort, generator, progress)

    def _ranking_weight(self, given: float | None, k: int) -> float:
        """Return the weight of the ranking term, which is an aid to training alone."""
        if given is None:
            labels = isinstance(self.domain, Simplex) or isinstance(self.optimizer, MirrorDescent)
            given = min(k, _MOST_RANKING) if labels else 0
        check_number("ranking", given, 0)
        return given if self.training else 0

    def _label_domain(self, user: str) -> Box | Simplex:
        """Return the domain, which must be one of labels."""
        if not isinstance(self.domain, Box | Simplex):
            raise ValueError(
                f"{user} works on labels, so the model needs domain=Simplex(classes) or, for "
                f"binary labels, domain=Box(). It has domain={self.domain!r}."
            )
        return self.domain

    def _prepare(
        self,
        x: Any,
        generator: Generator | None,
        start: Tensor | None = None,
        constraint: Constraint | None = None,
    ) -> _Descent:
        """Encode x, draw the starts, and find the landscape that they descend."""
        features = self._encode(x)
        start = self._draw(features, generator) if start is None else self._given(start, features)
        return self._descent(features, start, constraint, x)

    def _encode(self, x: Any) -> Tensor:
        """Return what the energy sees of x."""
        check_inputs(x, nested=self.encoder is not None)
        features = x if self.encoder is None else self.encoder(x)
        check_tensor("the encoder's output", features, floating=False)
        # Autocast may speed up the energy, but iterates need single precision.
        narrow = autocasting(features) and features.is_floating_point()
        return widen(features) if narrow else features

    def _descent(
        self, features: Tensor, start: Tensor, constraint: Constraint | None = None, x: Any = None
    ) -> _Descent:
        """Put the energy and the starts in the coordinates that the optimizer moves."""
        size = start.shape[0] * start.shape[1] * getattr(self.energy, "hidden", 1) * start.itemsize
        check_fits("the starts at the energy's width", size, start.device)
        if is_built_in(self.energy) and self.domain is None and constraint is None:
            # The paper's case: the optimizer moves y itself, in the units of the region.
            check_pair(features, start, self.energy.y_dim)
            region = own if (own := self.energy.region).fixed else self.region or own
            return _Descent(region, self.energy.standard(features), region.standardise(start))
        coordinates, over_outputs = coordinates_for(self, features, start)
        landscape = coordinates.pull_back(over_outputs, start)
        start = coordinates.standardise(start)
        projection = coordinates.projection(constraint, x, start)
        return _Descent(coordinates, landscape._replace(projection=projection), start, over_outputs)

    def _draw(self, x: Tensor, generator: Generator | None) -> Tensor:
        """Draw the model's own starts. Those with no region yet come in the unit cube."""
        waits = self._starts_wait()
        start: Tensor = self.starts(x, generator=generator)
        if not (waits and self.region):
            return start
        placed = self.region.from_unit(start)
        if self.domain is None:
            return placed
        return placed.where(self._allows(self.region), self.domain.box.from_unit(start))

    def _given(self, start: Tensor, x: Tensor) -> Tensor:
        """Return a caller's starts, if they suit the inputs and the model."""
        check_tensor("start", start, "B, K, D")
        dim = getattr(self.starts, "dim", start.shape[2])
        if (start.shape[0], start.shape[2]) != (x.shape[0], dim):
            raise ValueError(f"start must have shape ({len(x)}, K, {dim}), got {(*start.shape,)}")
        check_finite("start", start)
        if self.domain is not None:
            check_items(~self.domain.holds(start), "start lies outside the domain")
        return start.to(x) if x.is_floating_point() else start

    def _ends(self, descent: _Descent, generator: Generator | None) -> Tensor:
        """Run the optimizer, and return where it ends."""
        (end,) = deque(self.optimizer(descent.landscape, descent.start, generator), maxlen=1)
        return descent.coordinates.place(end)

    def _chosen(self, descent: _Descent, choose: Choose, generator: Generator | None) -> Tensor:
        """Return the chosen predictions, back-propagating through no others where that is safe."""
        # Running the chosen starts a second time needs parts that are known to repeat themselves.
        closed_form = is_unchanged(self.energy, ClosedFormEnergy)
        if not (
            closed_form and type(self.optimizer) is GradientDescent and torch.is_grad_enabled()
        ):
            ends = self._ends(descent, generator)
            return ends.take_along_dim(choose(ends.detach())[..., None], 1)
        with torch.no_grad():
            chosen = choose(self._ends(descent, generator))
        start = descent.start.take_along_dim(chosen[..., None], 1)
        return self._ends(descent._replace(start=start), generator)

    def _check_once(
        self, descent: _Descent, y: Tensor | None = None, cost: Cost = squared_distance
    ) -> None:
        """At the first step of training, say if the energy or the region cannot serve."""
        if self._checked or not (torch.is_grad_enabled() and has_values(descent.start)):
            return
        smooth = is_built_in(self.energy) and getattr(self.energy, "activation", None) != "relu"
        if not smooth and not isinstance(self.optimizer, LineSearch):
            check_curvature(descent.landscape, descent.start)
        if y is not None and self.region:
            self.region.check_targets(y, cost)
        self._checked = True

    @property
    def region(self) -> Region | None:
        """The model's region, or None while it waits for targets. Other models may be given it."""
        inner = self.energy_regions()
        regions = [self.starts.region] if isinstance(self.starts, Starts) else []
        # Inside a module of the user's own, an energy may be shown y in other units.
        regions = inner + regions if getattr(self.energy, "built_in_weight", 0) else regions + inner
        regions += [] if self.domain is None else [self.domain.box]
        fixed = [region for region in regions if region.fixed]
        return fixed[0] if fixed else None

    def energy_regions(self) -> list[Region]:
        """Return the regions of the built-in energies that the model holds."""
        return regions_in(self.energy, getattr(self.starts, "dim", None))

    def fix_region(self, y: Tensor | None) -> None:
        """Begin training: give each part that waits the model's region, or else one around y."""
        waiting = [region for region in self.energy_regions() if not region.fixed]
        if waiting or self._starts_wait():
            dim = getattr(self.starts, "dim", getattr(self.energy, "y_dim", None))
            region = self.region or Region.fit(y, dim)
            for one in waiting:
                one.fix(region)
            if self._starts_wait():
                self._place_starts(region)
        self.has_begun = True

    def _starts_wait(self) -> bool:
        return isinstance(self.starts, Starts) and not self.starts.region.fixed

    def _place_starts(self, region: Region) -> None:
        """Give the starts `region` or, if that reaches beyond the domain, the domain."""
        starts, domain = cast(Starts, self.starts), self.domain
        # Starts with no weights may serve other models too, unless they alone hold the region.
        if self.region and not isinstance(starts, LearnedStarts):
            memo = {id(starts.region): Region.given(None, starts.dim)}
            self.starts = starts = copy.deepcopy(starts, memo)
        starts.fix_region(region if domain is None or self._allows(region) else domain.box)

    def _allows(self, region: Region) -> Tensor:
        """Say whether the domain holds all of `region`."""
        assert self.domain is not None
        return self.domain.holds(region.corners()).all()
