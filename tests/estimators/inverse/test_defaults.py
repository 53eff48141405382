"""InverseRegressor on tables and functions as people really have them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import spenlib as sl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

Y = np.random.default_rng(0).uniform(-1, 1, (1000, 3))
WANTED = np.linspace(0.4, 0.9, 6)[:, None]


def ball(y):
    return (y**2).sum(-1)[..., None]


def fitted(X, y=Y, **options):
    options = {"k": 4, "width": 32, "max_steps": 400, "random_state": 0} | options
    return sl.InverseRegressor(**options).fit(X, y)


@pytest.fixture(scope="module")
def given():
    return fitted(ball(Y), forward=ball, max_steps=30)


def test_far_rows_are_fitted_and_named():
    X, y = ball(Y), Y.copy()
    X[5], y[6, 1] = -9999, -9999
    with pytest.warns(UserWarning, match=r"2 of 1000 rows.* 5 \(-9999, .* 6 \("):
        estimator = fitted(X, y, max_steps=2)
    assert estimator.outliers_ == [5, 6]
    assert estimator.bounds_[0, 1] == -9999


def test_a_row_that_is_far_only_from_its_designs_outcome_is_named():
    X, row = ball(Y), ball(Y).argmin()
    X[row] = 2.5
    with pytest.warns(UserWarning, match=rf"1 of 1000 rows.* {row} \(2.5, "):
        assert fitted(X, max_steps=30).outliers_ == [row]


def test_held_out_rows_are_not_far_just_because_the_others_are_fitted_exactly(given):
    y, held = given.model_.designs[:50].double(), torch.arange(5)
    x = given.model_.surrogate(y)
    x[held] += 0.1
    assert given._outliers(x, y, held, y.numpy()) == []
    x[7] += 2
    with pytest.warns(UserWarning, match="1 of 50 rows"):
        assert given._outliers(x, y, held, y.numpy()) == [7]


def test_a_column_that_is_constant_up_to_rounding_does_no_harm():
    same = np.where(Y[:, :1] > 0, 0.3, 0.1 + 0.2)
    estimator = fitted(np.c_[ball(Y), same], np.c_[Y, same], max_steps=60, bounds=(-1, 1))
    designs, errors = estimator.predict(np.c_[WANTED, np.full(6, 0.31)], return_error=True)
    assert np.abs(ball(designs[..., :3]) - WANTED[:, None]).max() < 0.03
    assert errors.max() < 0.03


def test_an_outcome_inside_a_jump_is_marked():
    estimator = fitted(Y[:, :1] + 0.3 * Y[:, 1:2] + 3 * (Y[:, :1] > 0))
    errors = estimator.predict([[-0.6], [1.5]], k=1, return_error=True)[1].ravel()
    assert errors[0] < 0.4
    assert errors[1] > 1
    with pytest.warns(UserWarning, match="1 of 2 outcomes are not reached.* row 1"):
        estimator.predict([[-0.6], [1.5]], k=1)


def test_noise_in_the_rows_does_not_excuse_missing_with_a_given_forward_model():
    def waves(y):
        y = np.asarray(y)
        return np.stack([np.sin(6 * y[..., 0]) + y[..., 0], y[..., 2] + y[..., 1] ** 2], -1)

    X = waves(Y) + [0, 0.5] * np.random.default_rng(1).normal(size=(1000, 2))
    designs = fitted(X, forward=waves, max_steps=30).predict(waves(Y[:50]))
    assert np.abs(waves(designs) - waves(Y[:50, None])).max() < 0.01


@pytest.mark.parametrize(
    "constraint",
    [
        lambda x, y: np.abs(np.asarray(y)[..., 0] - 0.3),
        lambda x, y: np.linalg.norm(np.asarray(y)[..., :2] - 0.3, axis=-1),
        lambda x, y: np.array([one[:, 0] - at for one, at in zip(y, [0.3] * 6, strict=False)]),
    ],
    ids=["absolute value", "norm", "loop over rows"],
)
def test_a_violation_may_be_written_in_any_natural_way(given, constraint):
    designs = given.predict(WANTED, 2, constraint)
    np.testing.assert_allclose(designs[..., 0], 0.3, atol=1e-3)
    assert np.abs(ball(designs) - WANTED[:, None]).max() < 0.01


def test_a_forward_model_that_rounds_or_fails_beyond_its_bounds():
    def simulate(y):
        assert (y[:, 0] >= 0).all()
        return (1e4 * ball(y)).round() / 1e4

    estimator = fitted(ball(Y), forward=simulate, bounds=([0, -1, -1], 1), max_steps=30)
    assert np.abs(ball(estimator.predict(WANTED)) - WANTED[:, None]).max() < 1e-3


def test_bounds_follow_their_labels():
    y, low = pd.DataFrame(Y[:50, :2], columns=["a", "b"]), pd.Series({"b": 0.0, "a": -1.0})
    assert fitted(ball(y.values), y, bounds=(low, 1), max_steps=1).bounds_[0].tolist() == [-1, 0]
    with pytest.raises(ValueError, match="bounds must be"):
        fitted(ball(y.values), y, bounds=(low.rename({"a": "c"}), 1))


def test_odd_arguments_work_or_are_named(given):
    assert given.forward_model()(np.array([[1, 1, 0]])).item() == pytest.approx(2)
    start = torch.full((6, 1, 3), 0.4, requires_grad=True)
    np.testing.assert_allclose(ball(given.predict(WANTED, start=start))[:, 0], WANTED, atol=1e-4)
    with pytest.raises(ValueError, match=r"y must have shape \(\.\.\., 3\)"):
        given.forward_model()(torch.ones(2, 1))
    with pytest.raises(ValueError, match="start must be"):
        given.predict(WANTED, start=np.ones((6, 0, 3)))
    for constraint in (lambda x, y: y[..., :0], lambda x, y: [y[..., 0], y[..., 1]]):
        with pytest.raises(ValueError, match="constraint must"):
            given.predict(WANTED, constraint=constraint)


def test_a_file_of_format_2_gives_the_answers_that_it_gave():
    path = Path(__file__).parents[2] / "fixtures" / "format-2-inverse.safetensors"
    designs, errors = sl.InverseRegressor.load(path).predict([[0.5]], return_error=True)
    np.testing.assert_allclose(designs, [[[0.643, -0.293], [-0.444, 0.55]]], atol=2e-3)
    assert errors.max() < 0.05
