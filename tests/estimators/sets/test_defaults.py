"""The fit is right on tables that are wide, skewed or dirty."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

import spenlib as sl
from spenlib.estimators.sets.chances import fixed_chances
from spenlib.estimators.sets.ensemble import Ensemble, Forecast, merged
from spenlib.estimators.sets.fitting import sole_network
from spenlib.estimators.sets.folds import Folds, Rows

QUERIES = np.linspace(0.2, 3.8, 50)[:, None]


def fit(X, y, k=2, seed=0, max_steps=150):
    return sl.SetRegressor(k, max_steps=max_steps, random_state=seed).fit(X, y)


def roots(rows, seed=0):
    y = np.random.default_rng(seed).uniform(-2, 2, rows)
    return y[:, None] ** 2, y


def root_error(predictions):
    return np.abs(np.sort(predictions[..., 0]) - np.sqrt(QUERIES) * [-1, 1]).mean()


@pytest.mark.parametrize(("rows", "columns"), [(30, 500), (50, 2000), (100, 100)])
@pytest.mark.parametrize(("signal", "most"), [(0, 1.15), (3, 0.3)])
def test_wide_tables_do_as_well_as_fixed_quantiles(rows, columns, signal, most):
    random = np.random.default_rng(rows)
    factor, noise = random.normal(size=(2, rows + 1000))
    X = random.normal(size=(len(noise), columns)) + np.sign(signal) * factor[:, None]
    y = signal * factor + noise
    estimator, new = fit(X[:rows], y[:rows], k=5, max_steps=60), slice(rows, None)
    quantiles = np.quantile(y[:rows], [0.1, 0.3, 0.5, 0.7, 0.9])
    assert -estimator.score(X[new], y[new]) < most * ((y[new, None] - quantiles) ** 2).min(1).mean()
    predictions = estimator.predict(X[new])[..., 0]
    assert np.diff(np.sort(predictions)).min() > 0.2
    shares = np.bincount(np.abs(predictions - y[new, None]).argmin(1)) / 1000
    assert np.abs(estimator.predict_proba(X[new]) - shares).mean() < 0.1


@pytest.mark.parametrize(
    "warp",
    [lambda x: np.exp(4 * x), lambda x: 1 / x, lambda x: np.tan(np.pi * (x / 4 - 0.5))],
    ids=["exp", "inverse", "tan"],
)
def test_skewed_inputs_lose_nothing(warp):
    X, y = roots(1000)
    assert root_error(fit(warp(X), y).predict(warp(QUERIES))) < 0.03


def test_gross_inputs_do_not_move_the_sets():
    X, y = roots(1000)
    X[:6, 0] = [-9999, -9999, -9999, 500, 1e6, 1e200]
    assert root_error(fit(X, y).predict(QUERIES)) < 0.03


def test_what_is_linear_in_a_skewed_input_extrapolates():
    random = np.random.default_rng(0)
    x = random.lognormal(0, 2, 500)
    estimator = fit(x[:, None], 3 * x + random.normal(size=500), max_steps=60)
    np.testing.assert_allclose(estimator.predict([[2 * x.max()]]), 6 * x.max(), rtol=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_both_square_roots_are_equally_likely(seed):
    chances = fit(*roots(500, seed), seed=seed).predict_proba(QUERIES)
    assert np.abs(chances - 0.5).max() < 0.05


@pytest.mark.parametrize(
    ("rows", "chance"),
    [
        (500, lambda x: 0.7 + 0 * x),
        (1000, lambda x: 0.2 + 0.15 * x),
        (1000, lambda x: np.sin(x) ** 2),
    ],
    ids=["fixed", "linear", "wave"],
)
def test_unequal_chances_are_learned(rows, chance):
    x, draw = np.random.default_rng(0).uniform(size=(2, rows, 1))
    estimator = fit(4 * x, np.where(draw < chance(4 * x), 1, -1) * np.sqrt(4 * x))
    positive = estimator.predict_proba(QUERIES)[estimator.predict(QUERIES)[..., 0] > 0]
    assert np.abs(positive - chance(QUERIES[:, 0])).mean() < 0.08


def test_fixed_chances_are_the_posterior_mean():
    def chance_of_wins(first):
        return 0.5 ** (first + 6) + integrate.quad(lambda p: p**first * (1 - p) ** 6, 0, 1)[0]

    expected = chance_of_wins(11) / chance_of_wins(10)
    assert fixed_chances(np.array([10, 6])) == pytest.approx([expected, 1 - expected])


def test_discrete_levels_are_hit_and_covered():
    x, noise = np.random.default_rng(0).normal(size=(2, 2000, 1))
    y = 0.1 * (x + noise).round().clip(-1, 1) + 7
    estimator = fit(x[:500], y[:500], k=3, max_steps=40)
    misses = np.abs(estimator.predict(x[500:])[..., 0] - y[500:])
    assert misses.min(1).max() < 1e-6
    assert (misses <= estimator.predict_radius(x[500:])).any(1).mean() > 0.87


def test_a_steep_trend_does_not_hide_a_small_curve():
    x, noise = np.random.default_rng(0).uniform(-1, 1, (2, 1500, 1))
    y = 1e3 * x + np.sin(4 * x) + 0.1 * noise
    # The best two points for uniform noise leave a quarter of its variance.
    assert -fit(x[:500], y[:500]).score(x[500:], y[500:]) < 1.3 * 0.01 / 3 / 4


def test_networks_are_averaged_unless_they_gave_the_modes_to_different_points(g):
    points = torch.tensor([[-1.0], [1.0]]) + 0.01 * torch.randn(5, 2, 2, 1, generator=g)
    points[3:, 1] = points[3:, 1].flip(1)
    chances = torch.tensor([0.2, 0.8])[(points[..., 0] > 0).long()]
    found = merged(Forecast(points, chances.log(), chances)).ranked()
    torch.testing.assert_close(found.points[0], points[:, 0].mean(0).flip(0))
    torch.testing.assert_close(found.points[1], torch.tensor([[1.0], [-1.0]]), atol=0.03, rtol=0)
    torch.testing.assert_close(found.log_chances.exp(), torch.tensor([[0.8, 0.2]] * 2))


@pytest.mark.parametrize("rare", [0, 1])
def test_the_route_for_predicting_gives_the_forecast_that_was_trained(rare, g):
    model, x = Ensemble(3, 2, 4, 8, 3, rare, g), torch.randn(9, 3, generator=g)
    with torch.no_grad():
        for weight in (*model.parameters(), model.trend, model.lines, model.log_shares):
            weight.normal_(std=0.3, generator=g)
        expected = model(x)
    with torch.inference_mode():
        torch.testing.assert_close(model(x), expected)
        torch.testing.assert_close(model.without_distances(x)[:2], expected[:2])


def test_an_average_that_does_worse_gives_way_to_the_best_network(g):
    model, x = Ensemble(1, 1, 2, 4, 2, 0, g), torch.zeros(2, 1, 1)
    held, offsets = Rows(x, x, torch.ones(2, 1), torch.arange(2)[:, None]), model.offsets.view(2, 2)
    offsets.copy_(torch.tensor([[-0.2, 1], [0.1, 1]]))
    assert sole_network(model, held, 2) is None
    # Each network has a point near the target, and the average has none.
    offsets.copy_(torch.tensor([[-1, 0.1], [0, 1]]))
    assert sole_network(model, held, 2) == 1
    model.keep_only(1)
    assert model(x[0]).points.flatten().tolist() == pytest.approx([0, 1], abs=1e-3)


@given(st.lists(st.integers(1, 9), min_size=4, max_size=12), st.integers(2, 4))
def test_each_row_is_held_out_once_and_from_a_network_that_never_sees_its_group(sizes, count):
    group = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    x, generator = torch.arange(len(group)), torch.Generator().manual_seed(0)
    folds = Folds(Rows(x, x, torch.ones(len(x)), group), count, 8, generator, False)
    assert sorted(folds.held.x[folds.held.weight > 0].tolist()) == x.tolist()
    for training, held in zip(folds.training, folds.held.x, strict=True):
        assert torch.cat([training, held]).unique().tolist() == x.tolist()
        assert not torch.isin(group[held], group[training]).any()


def test_repeated_rows_are_named_and_in_groups_are_not_memorised():
    random = np.random.default_rng(0)
    X = random.normal(size=(2150, 6))
    y, rows = X[:, 0] + random.normal(size=2150), np.tile(np.arange(150), 5)
    with pytest.warns(UserWarning, match="750 of 750 rows equal another row.*groups"):
        fit(X[rows], y[rows], max_steps=1)
    estimator = sl.SetRegressor(3, max_steps=150, random_state=0)
    estimator.fit(X[rows], y[rows], groups=rows.astype(str))
    # The best three points for a standard Gaussian cost 0.19.
    assert -estimator.score(X[150:], y[150:]) < 0.25
    misses = np.abs(estimator.predict(X[150:])[..., 0] - y[150:, None])
    assert (misses <= estimator.predict_radius(X[150:])).any(1).mean() > 0.85
    with pytest.raises(ValueError, match=r"groups must have shape \(750,\), got \(3,\)"):
        estimator.fit(X[rows], y[rows], groups=[1, 2, 3])
    with pytest.raises(ValueError, match="groups must have at least 2 labels"):
        estimator.fit(X[rows], y[rows], groups=0 * rows)


@pytest.mark.filterwarnings("ignore:.*lie far from all others")
@pytest.mark.parametrize("seed", [200, 201])
def test_the_end_of_a_smooth_tail_is_no_rare_mode(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(3400, 3))
    y = np.exp(1.5 * X[:, 0]) * (1 + 0.05 * random.normal(size=3400))
    model = sl.SetRegressor(k=4, random_state=seed).fit(X[:400], y[:400])
    assert model.model_.rare == 0
    assert -model.score(X[400:], y[400:]) < 0.2 * y[400:].var()
