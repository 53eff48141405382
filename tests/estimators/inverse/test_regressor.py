import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

import spenlib as sl
from spenlib.randomness import perceptron

ONE_ANSWER = "expects one answer a row; predict returns (N, K, D)"
CANNOT_MEET = dict.fromkeys(
    [
        "check_regressors_train",
        "check_regressor_multioutput",
        "check_estimator_sparse_array",
        "check_estimator_sparse_matrix",
    ],
    ONE_ANSWER,
)
CANNOT_MEET |= dict.fromkeys(
    ["check_methods_sample_order_invariance", "check_methods_subset_invariance"],
    "asks for seven digits, and the descent magnifies the rounding of single precision",
)
CANNOT_MEET["check_estimators_nan_inf"] = "expects predict to refuse NaN, which frees an outcome"
WANTED = np.linspace(0.2, 0.9, 20)[:, None]


def ring(y):
    return (y**2).sum(-1)[..., None]


def fitted(function=ring, dim=2, noise=0.0, rows=1000, **options):
    random = np.random.default_rng(0)
    y = random.uniform(-1, 1, (rows, dim))
    X = function(y) + random.normal(0, noise, function(y).shape)
    options = {"k": 4, "width": 32, "max_steps": 600, "random_state": 0} | options
    return sl.InverseRegressor(**options).fit(X, y)


def least_gap(designs):
    gaps = np.linalg.norm(designs[:, None] - designs[:, :, None], axis=-1)
    return gaps[:, *np.triu_indices(designs.shape[1], 1)].min()


@pytest.fixture(scope="module")
def learned():
    return fitted()


@pytest.mark.filterwarnings("ignore:.*outcomes are not reached")
@parametrize_with_checks(
    [sl.InverseRegressor(2, width=8, max_steps=5, random_state=0)],
    expected_failed_checks=lambda _: CANNOT_MEET,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("k", [1, 4, 30])
def test_any_number_of_answers_are_valid_different_and_in_order(learned, k):
    designs, errors = learned.predict(WANTED, k, return_error=True)
    assert designs.shape == (20, k, 2)
    assert np.abs(ring(designs) - WANTED[:, None]).max() < 0.005
    assert (np.diff(errors[..., 0]) >= 0).all()
    assert k == 1 or least_gap(designs) > 1e-4


def test_four_answers_cover_a_circle_nearly_as_the_corners_of_a_square_do(learned):
    turn = np.linspace(0, 2 * np.pi, 100, endpoint=False)
    circles = np.sqrt(WANTED)[..., None] * np.c_[np.cos(turn), np.sin(turn)]
    costs = sl.oracle_cost(torch.tensor(learned.predict(WANTED)), torch.tensor(circles))
    assert costs < 1.15 * WANTED.mean() * 2 * (1 - np.sinc(1 / 4))


def test_a_rows_answers_do_not_depend_on_the_other_rows(learned):
    alone = np.concatenate([learned.predict(row[None]) for row in WANTED[::4]])
    together = learned.predict(WANTED[::-1])[::-1][::4]
    # Answers whose errors tie within rounding may change places.
    np.testing.assert_allclose(np.sort(alone, 1), np.sort(together, 1), atol=1e-3)


def test_an_outcome_that_no_design_gives_shows_in_its_error_or_a_warning(learned):
    designs, errors = learned.predict([[-1.0], [5.0]], return_error=True)
    np.testing.assert_allclose(errors[:, 0, 0], [1, 3], atol=0.1)
    assert np.abs(designs).max() <= 1
    with pytest.warns(UserWarning, match="2 of 3 outcomes are not reached.* row 1") as caught:
        learned.predict([[0.5], [-0.05], [5.0]])
    assert [warning.filename for warning in caught] == [__file__]


def test_fitted_attributes_are_arrays(learned):
    assert type(learned.bounds_) is type(learned.forward_error_) is np.ndarray
    np.testing.assert_allclose(learned.bounds_, [[-1, -1], [1, 1]], atol=0.01)
    np.testing.assert_allclose(learned.forward_error_, np.zeros(1), atol=2e-3, strict=True)
    assert learned.outliers_ == []
    assert not hasattr(sl.InverseRegressor(), "bounds_")


def test_noise_is_averaged_out_and_reported():
    designs, errors = fitted(noise=0.1, rows=3000).predict(WANTED, return_error=True)
    assert np.abs(ring(designs) - WANTED[:, None]).mean() < 0.02
    assert errors.mean() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("arrays", [False, True], ids=["tensors", "arrays"])
def test_constraints_are_met_in_any_units(learned, arrays):
    def constraint(x, y):
        return 1e-9 * np.maximum(y - 0.1, 0)[..., 0] if arrays else 1e9 * (y[..., :1] - 0.1).relu()

    designs = learned.predict(WANTED, constraint=constraint)
    assert designs[..., 0].max() <= 0.1
    assert np.abs(ring(designs) - WANTED[:, None]).max() < 0.005
    assert least_gap(designs) > 1e-4


def test_a_constraint_may_hold_a_value_for_each_row(learned):
    stuck = torch.linspace(-0.4, 0.4, len(WANTED))[:, None]
    designs = learned.predict(WANTED, 2, lambda x, y: y[..., 0] - stuck)
    np.testing.assert_allclose(designs[..., 0], stuck.expand(-1, 2), atol=1e-6)
    assert np.abs(ring(designs) - WANTED[:, None]).max() < 0.005


def test_a_constraint_that_nothing_meets_is_marked(learned):
    options = {"constraint": lambda x, y: y[..., :1] - 3}
    assert np.isinf(learned.predict(WANTED, return_error=True, **options)[1]).all()
    with pytest.warns(UserWarning, match="80 of 80 answers"):
        assert np.abs(learned.predict(WANTED, **options)).max() <= 1


def test_given_starts_lead_to_the_nearest_solutions(learned):
    designs = learned.predict([[0.25]], start=[[[0.0, -0.7]]])
    np.testing.assert_allclose(designs, [[[0, -0.5]]], atol=0.01)


@pytest.mark.parametrize(
    "forward",
    [
        ring,
        lambda y: y.square() @ torch.ones(2),
        lambda y: np.array([[a * a + b * b] for a, b in np.asarray(y)]),
        lambda y: ring(y).detach(),
        lambda y: ring(y) + 0 * (y[:, :1].abs() - 0.3).sqrt(),
    ],
    ids=["tensors", "single precision", "arrays", "no gradient", "NaN in places"],
)
def test_a_given_forward_model_is_solved_to_rounding(forward):
    designs = fitted(forward=forward, max_steps=100).predict(WANTED)
    reached = np.asarray(forward(torch.tensor(designs).float().flatten(0, 1)))
    assert np.abs(reached.reshape(20, 4) - WANTED).max() < 1e-3
    assert np.median(np.abs(reached.reshape(20, 4) - WANTED)) < 1e-6


def test_a_module_is_used_and_left_as_it_was(g):
    module = perceptron(3, 8, 12, generator=g).append(torch.nn.Dropout())
    before = pickle.dumps([weight.tolist() for weight in module.parameters()])

    def simulate(y):
        return module[:-1](torch.tensor(y).float()).detach().numpy()

    y = np.array([[0.3, -0.2, 0.5]])
    designs = fitted(simulate, 3, forward=module, max_steps=50).predict(simulate(y))
    # Twelve outcomes leave one solution, so it is repeated.
    np.testing.assert_allclose(designs[0], y.repeat(4, 0), atol=1e-3)
    assert module.training
    assert before == pickle.dumps([weight.tolist() for weight in module.parameters()])


def test_bounds_may_be_narrower_or_wider_than_the_data():
    estimator = fitted(forward=ring, bounds=([0, -3], [0.5, np.inf]), max_steps=50)
    designs = estimator.predict([[0.5], [6.0]], k=12)
    assert 0 <= designs[..., 0].min() < designs[..., 0].max() <= 0.5
    assert np.abs(ring(designs)[..., 0] - [[0.5], [6]]).max() < 1e-5


def test_each_column_may_have_its_own_units():
    def simulate(y):
        return np.stack([np.sin(2 * y[..., 0]) + y[..., 1], y[..., 1] * y[..., 2]], -1)

    y, results = np.random.default_rng(0).uniform(-1, 1, (1000, 3)), []
    for scale, shift in [([1, 100, 1e4], 0), ([1e6, 1e-6, 1], [-1e9, 1e-2, 1e4])]:
        X = (simulate(y) * scale[:2]) + 1e3
        estimator = sl.InverseRegressor(
            4, standardize=True, width=32, max_steps=600, random_state=0
        )
        designs = (estimator.fit(X, y * scale + shift).predict(X[:500]) - shift) / scale
        assert np.quantile(np.abs(simulate(designs) - simulate(y[:500, None])), 0.95) < 0.005
        results.append(np.square(designs - y[:500, None]).sum(-1).min(1).mean())
    # Rounding sends short fits to different local optima, whose costs differ by a fifth or so.
    assert results[0] == pytest.approx(results[1], rel=0.3)


def test_answers_are_spread_in_the_users_units_unless_they_are_standardized():
    y = np.random.default_rng(0).uniform(-1, 1, (500, 3))
    for standardize, least, most in [(False, 0, 0.03), (True, 0.035, 0.15)]:
        options = {"standardize": standardize, "width": 16, "max_steps": 200, "random_state": 0}
        estimator = sl.InverseRegressor(4, **options).fit(y[:, 2:], y * [100, 1, 1])
        # Four points in a row leave 1/48 along the first axis, and four in a square more.
        firsts = estimator.predict([[0.0]])[0, :, 0] / 100
        assert least < np.square(firsts - y[:, :1]).min(1).mean() < most


def test_constant_columns_and_more_answers_than_rows():
    y = np.c_[np.random.default_rng(0).uniform(-1, 1, (20, 2)), np.full(20, 7.0)]
    estimator = sl.InverseRegressor(
        2, forward=lambda y: ring(y[:, :2]), max_steps=5, random_state=0
    )
    designs = estimator.fit(ring(y[:, :2]), y).predict([[0.3]], k=40)
    assert estimator.outliers_ == []
    assert (designs[..., 2] == 7).all()
    assert np.abs(ring(designs[..., :2]) - 0.3).max() < 1e-5
    assert least_gap(designs) > 1e-4


def test_it_saves_and_loads(learned, tmp_path):
    learned.save(tmp_path / "model")
    for copy in (sl.InverseRegressor.load(tmp_path / "model"), pickle.loads(pickle.dumps(learned))):
        np.testing.assert_array_equal(copy.predict(WANTED, 9), learned.predict(WANTED, 9))
    with pytest.raises(ValueError, match="not a saved SetRegressor"):
        sl.SetRegressor.load(tmp_path / "model")

    y = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (50, 2)), columns=["a", "b"])
    X = pd.DataFrame(ring(y.to_numpy()), columns=["area"])
    given = clone(learned).set_params(forward=ring, max_steps=5, bounds=(-1, np.ones(2))).fit(X, y)
    given.save(tmp_path / "model")
    with pytest.raises(ValueError, match="forward must be given"):
        sl.InverseRegressor.load(tmp_path / "model")
    assert sl.InverseRegressor.load(tmp_path / "model", ring).score(X, y) == given.score(X, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (1, 0)}, "bounds must be"),
        ({"bounds": ([0, 0, 0], 1)}, "bounds must be"),
        ({"forward": "ring"}, "forward must be a function"),
        ({"forward": lambda y: y}, "forward must map designs"),
        ({"forward": lambda y: y[7] + y[8]}, "forward must take a batch"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fitted(**options)
