"""All that a fitted :class:`InverseRegressor` holds."""

import functools
from typing import Self

import torch
from sklearn.neighbors import NearestNeighbors
from torch import Generator, Tensor, nn

from spenlib.estimators.inverse.axes import Axes
from spenlib.estimators.inverse.manifold import Manifold, empty_buffers
from spenlib.estimators.inverse.surrogate import Surrogate
from spenlib.randomness import perceptron, seeded


class InverseModel(nn.Module):
    """The axes, the surrogate, the heads, the designs' manifold and some of the training rows.

    Attributes:
        outcomes: Those rows' standard outcomes, (N, P).
        designs: Their standard designs, which serve as spare starts, (N, D).
        spacing: The furthest that one of their outcomes lies from all the others.
        bounds: The least and the greatest design in the user's units, (2, D).
        noise: The forward model's root mean squared error in standard units, (P,).
    """

    def __init__(
        self, x_axes: Axes, y_axes: Axes, features: int, k: int, width: int, generator: Generator
    ) -> None:
        super().__init__()
        x_dim, y_dim = x_axes.columns.shape[1], y_axes.columns.shape[1]
        self.sizes = {"features": features, "k": k, "width": width}
        self.x_axes, self.y_axes, self.manifold = x_axes, y_axes, Manifold(y_axes.place)
        self.surrogate = Surrogate(y_dim, x_dim, width, generator)
        self.heads = perceptron(features, width, width, k * y_dim, generator=generator).float()
        self.outcomes, self.designs, self.spacing, self.bounds, self.noise = empty_buffers(5)

    @classmethod
    def restored(cls, sizes: dict[str, int], state: dict[str, Tensor]) -> Self:
        """Build a model from its `sizes` and its state dict."""
        x_axes, y_axes = Axes(state["x_axes.columns"]), Axes(state["y_axes.columns"])
        model = cls(x_axes, y_axes, **sizes, generator=seeded(0)).eval().requires_grad_(False)
        for name, buffer in model.named_buffers():
            buffer.data = state[name]  # The shapes of most buffers depend on the training rows.
        model.load_state_dict(state)
        return model

    def forward(self, designs: Tensor) -> Tensor:
        """Return the surrogate's outcomes for designs (N, D), both in the user's units."""
        return self.x_axes.place(self.surrogate(self.y_axes.standardise(designs)))

    def place_inside(self, y: Tensor) -> Tensor:
        """Map standard designs to the user's units and clamp them, with the gradient unclamped."""
        designs = self.y_axes.place(y)
        return designs.detach().clamp(*self.bounds) + (designs - designs.detach())

    def sample(self) -> Tensor:
        """Return a few designs on which to try a user's function."""
        return self.place_inside(self.designs[:3].double())

    def keep(self, x: Tensor, y: Tensor) -> None:
        """Hold on to standard outcomes and their designs."""
        self.outcomes, self.designs = x.float(), y.float()
        distinct = self.outcomes.unique(dim=0).numpy()
        index = NearestNeighbors(n_neighbors=min(len(distinct), 2)).fit(distinct)
        self.spacing = torch.tensor(index.kneighbors(distinct)[0].max())

    @functools.cached_property
    def _index(self) -> NearestNeighbors:
        return NearestNeighbors().fit(self.outcomes.double().numpy())

    def _nearest(self, x: Tensor, count: int) -> Tensor:
        """Return the rows (B, count) nearest to outcomes x, in the columns that are not NaN."""
        index = self._index
        if x.isnan().any():
            index = NearestNeighbors(metric="nan_euclidean").fit(self.outcomes.double().numpy())
        return torch.tensor(index.kneighbors(x.numpy(), count)[1])

    def gaps(self, x: Tensor) -> Tensor:
        """Return how far outcomes (B, P) lie from the nearest row's, less `spacing`, by column.

        A smooth surrogate bridges a jump with a ramp, and so claims outcomes that no design has.
        """
        offsets = (self.outcomes[self._nearest(x, 1)[:, 0]] - x).abs().nan_to_num(0)
        return offsets * (1 - self.spacing / offsets.norm(dim=1, keepdim=True)).nan_to_num(0).relu()

    def neighbours(self, x: Tensor, first: int, count: int) -> Tensor:
        """Return designs (B, count, D) of the rows nearest to outcomes x, from rank `first`."""
        rows, ranks = len(self.outcomes), torch.arange(first, first + count)
        nearest = self._nearest(x, min(first + count, rows))
        # When the rows run out, go on to points between two of them.
        laps = ranks // rows
        one, other = (self.designs[nearest[:, at % rows]] for at in (ranks, ranks + laps))
        return one.lerp(other, (laps / (2 * laps + 1)).to(one)[:, None])
