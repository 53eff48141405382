"""Outputs with many axes: the local term, and starts along the principal axes."""

import copy

import pytest
import torch

import spenlib as sl
from spenlib.energies.regions import Region
from spenlib.randomness import seeded

D = 100


def two_ways(count=600):
    """A trend, plus or minus one fixed direction. The mean answer costs D."""
    g = seeded(0)
    x, sign = torch.randn(count, 3, generator=g), torch.randn(count, 1, generator=g).sign()
    trend, fork = torch.randn(3, D, generator=g), torch.randn(D, generator=g).sign()
    return x, x @ trend + sign * fork


def spen(kind=sl.MLPEnergy, k=8, **options):
    return sl.RandomizedSPEN(
        kind(3, D, 8, generator=seeded(1), **options), sl.StratifiedStarts(k, D)
    )


def trained(model, x, y, steps=400):
    sl.train(model, (x, y), steps=steps, batch_size=32, generator=seeded(2), progress=False)
    return model


@pytest.mark.parametrize("kind", [sl.MLPEnergy, sl.HyperEnergy])
def test_the_defaults_find_both_ways_in_any_units(kind):
    x, y = two_ways()
    costs = [
        sl.oracle_cost(trained(spen(kind), x, target)(x, generator=seeded(3)), target) / scale**2
        for scale, target in [(1, y), (500, 500 * y - 2000)]
    ]
    assert costs[0] < D / 10
    assert costs[1].item() == pytest.approx(costs[0].item(), rel=0.1)


@pytest.mark.parametrize("x_dim", [0, 3])
def test_the_gradient_with_a_local_term_is_autograds(x_dim, g):
    energy = sl.MLPEnergy(x_dim, 20, 4, region=sl.Gaussian(1, 3), generator=g).double()
    x = torch.randn(2, 3, generator=g).double()
    y = torch.randn(2, 3, 20, generator=g).double().requires_grad_()
    expected = torch.autograd.grad(energy(x, y).sum(), y)[0]
    torch.testing.assert_close(energy.condition(x).gradient(y), expected)
    assert energy.local is not None
    assert sl.MLPEnergy(x_dim, 16).local is None


def test_starts_span_two_standard_deviations_along_the_leading_axis(g):
    axis = torch.nn.functional.normalize(torch.randn(D, generator=g), dim=0)
    y = 7 + 5 * torch.randn(4000, 1, generator=g) * axis
    starts = sl.UniformStarts(500, D, region=Region.fit(y, D))
    offsets = starts(torch.ones(1), generator=g)[0] - 7
    along = offsets @ axis
    assert (offsets - along[:, None] * axis).abs().max() < 0.01
    assert [along.min(), along.max()] == pytest.approx([-10, 10], abs=0.6)


def test_the_axes_reach_a_state_dict_an_average_and_a_model_with_more_starts():
    (x, y), model = two_ways(), spen()
    average = torch.optim.swa_utils.AveragedModel(model)
    expected = trained(model, x, y, 5)(x, generator=seeded(3))
    loaded = spen()
    loaded.load_state_dict(model.state_dict())
    average.update_parameters(model)
    rebuilt = sl.RandomizedSPEN(model.energy, sl.StratifiedStarts(8, D), model.optimizer)
    for other in (loaded, average, rebuilt, copy.deepcopy(model)):
        torch.testing.assert_close(other.eval()(x, generator=seeded(3)), expected)


@pytest.mark.parametrize("kind", [sl.MLPEnergy, sl.HyperEnergy])
def test_weights_with_no_local_term_load_into_the_default_energy(kind):
    x, y = two_ways(8)
    old, new = kind(3, D, 8, local=0, region=sl.Box(0, 9)), kind(3, D, 8)
    new.load_state_dict(old.state_dict())
    torch.testing.assert_close(new(x, y[:, None]), old(x, y[:, None]))
