"""A costly simulator, free outcomes, and the spread of answers under a constraint."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import spenlib as sl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

Y = np.random.default_rng(0).uniform(-1, 1, (400, 3))
WANTED = np.c_[np.linspace(-0.5, 0.5, 10), np.linspace(0.3, -0.3, 10)]


def plane(y):
    return y[..., :2]


def bent(y):
    """The truth, of which `plane` is a rough model."""
    return y[..., :2] + 0.05 * np.sin(2 * y[..., 1:] + 1)


def fitted(function, y=Y, **options):
    options = {"k": 4, "width": 16, "max_steps": 20, "random_state": 0} | options
    return sl.InverseRegressor(**options).fit(function(y), y)


@pytest.fixture(scope="module")
def learned():
    return fitted(plane)


@pytest.fixture(scope="module")
def given():
    return fitted(plane, forward=plane)


def logged(function, batches):
    return lambda y: batches.append(y.copy()) or function(y)


@pytest.mark.parametrize("kind", ["learned", "given"])
@pytest.mark.parametrize(
    ("calls", "least", "most"), [(1, 0.03, 0.06), (2, 1e-3, 6e-3), (3, 0, 6e-4), (6, 0, 1e-5)]
)
def test_runs_correct_the_answers_and_measure_their_errors(kind, calls, least, most, request):
    batches = []
    designs, errors = request.getfixturevalue(kind).predict(
        WANTED, simulator=logged(bent, batches), calls=calls, return_error=True
    )
    assert len(batches) <= calls
    assert max(map(len, batches)) == 40
    np.testing.assert_allclose(errors, np.abs(bent(designs) - WANTED[:, None]), atol=1e-12)
    assert least < errors.max() < most


def test_answers_that_need_no_correction_get_one_run(given):
    batches = []
    given.predict(WANTED, simulator=logged(lambda y: torch.tensor(plane(y)), batches), calls=9)
    assert len(batches) == 1


def test_a_repeated_answer_costs_no_run(given):
    batches = []
    designs = given.predict(WANTED, start=np.zeros((10, 4, 3)), simulator=logged(bent, batches))
    assert max(map(len, batches)) == len(WANTED)
    np.testing.assert_allclose(bent(designs), WANTED[:, None].repeat(4, 1), atol=1e-3)


def test_a_chain_of_near_repeats_loses_no_answer(given):
    # Each is within the limit of the next, but the first is not within it of the third.
    start = np.zeros((10, 4, 3))
    start[..., 2] = 4e-4 * np.arange(4)
    designs, errors = given.predict(WANTED, start=start, simulator=bent, return_error=True)
    np.testing.assert_allclose(errors, np.abs(bent(designs) - WANTED[:, None]), atol=1e-12)


def test_more_runs_never_make_an_answer_worse(given):
    def reversed_slope(y):
        return -5 * plane(y) ** 3

    options = {"start": np.zeros((10, 1, 3)), "simulator": reversed_slope, "return_error": True}
    errors = [given.predict(WANTED, calls=calls, **options)[1] for calls in (1, 2, 3)]
    assert (np.diff(np.square(errors / Y[:, :2].std(0)).sum(-1), axis=0) <= 1e-12).all()


@pytest.mark.parametrize("failure", [np.nan, np.inf])
def test_a_failed_run_loses_that_answer_alone(given, failure):
    def fragile(y):
        return np.where(y[:, 2:] > 0.5, failure, bent(y))

    start, batches = np.tile([[0, 0, 0.9], [0, 0, -0.2]], (10, 1, 1)), []
    options = {"start": start, "simulator": logged(fragile, batches)}
    designs, errors = given.predict(WANTED, return_error=True, **options)
    assert list(map(len, batches[:2])) == [20, 10]
    assert np.isinf(errors[:, 1]).all()
    alone = given.predict(WANTED, start=start[:, 1:], simulator=bent)
    np.testing.assert_allclose(designs[:, :1], alone, atol=1e-9)
    with pytest.warns(UserWarning, match="10 of 20 answers .* NaN"):
        given.predict(WANTED, **options)


def test_a_later_failure_leaves_the_run_before_it(given):
    results = iter([bent, lambda y: np.nan * bent(y)])
    found = given.predict(WANTED, simulator=lambda y: next(results)(y), return_error=True)
    first = given.predict(WANTED, simulator=bent, calls=1, return_error=True)
    np.testing.assert_array_equal(np.dstack(found), np.dstack(first))


def test_the_simulator_sees_only_allowed_designs(learned):
    batches = []
    simulator = logged(bent, batches)
    designs = learned.predict(WANTED, 2, lambda x, y: y[..., 2] - 0.25, simulator=simulator)
    np.testing.assert_allclose(np.concatenate(batches)[:, 2], 0.25, atol=1e-4)
    assert np.abs(bent(designs) - WANTED[:, None]).max() < 1e-3
    batches.clear()
    with pytest.warns(UserWarning, match="1 of 1 answers"):
        learned.predict(WANTED[:1], 1, lambda x, y: y[..., 2] - 5, simulator=simulator)
    assert batches == []


def test_a_simulators_data_frame_is_read_by_name(given):
    def table(y):
        first, second = bent(y).T
        return pd.DataFrame({"run": "done", "drag": second, "lift": first})

    named = copy.copy(given)
    named.columns_ = given.columns_ | {"X": ["lift", "drag"]}
    expected = given.predict(WANTED, 2, simulator=bent)
    np.testing.assert_array_equal(named.predict(WANTED, 2, simulator=table), expected)


def test_a_measured_miss_brings_a_warning(learned):
    with pytest.warns(UserWarning, match="10 of 10 outcomes are not reached"):
        learned.predict(WANTED, simulator=bent, calls=1)


def test_a_free_outcome_varies_and_the_other_rows_are_as_they_were(learned):
    wanted = pd.DataFrame([[0.5, None], [0.2, 0.1], [None, -0.5]], dtype="Float64")
    designs, errors = learned.predict(wanted, return_error=True)
    np.testing.assert_allclose([designs[0, :, 0], -designs[2, :, 1]], 0.5, atol=1e-3)
    assert min(np.ptp(designs[0, :, 1]), np.ptp(designs[2, :, 0])) > 0.8
    assert errors[0, :, 1].max() == errors[2, :, 0].max() == 0 < errors.max() < 1e-3
    np.testing.assert_array_equal(designs[1:2], learned.predict([[0.2, 0.1]]))


def test_the_simulator_may_say_anything_of_a_free_outcome(given):
    designs = given.predict([[0.5, np.nan]], simulator=lambda y: bent(y) * [1, np.nan])
    np.testing.assert_allclose(bent(designs)[..., 0], 0.5, atol=1e-3)


def test_an_outcome_out_of_reach_is_missed_beside_a_free_one(learned):
    errors = learned.predict([[3.0, np.nan]], 1, return_error=True)[1]
    np.testing.assert_allclose(errors, [[[2, 0]]], atol=0.05)


@pytest.mark.parametrize(("k", "cap"), [(4, 0.0), (4, -0.8), (2, 0.6)])
def test_answers_are_spread_evenly_under_a_cap(given, k, cap):
    designs = given.predict([[0.1, 0.2]], k, lambda x, y: (y[..., 2] - cap).relu())
    shares = np.sort(designs[0, :, 2] + 1) / (cap + 1)
    np.testing.assert_allclose(shares, (np.arange(k) + 0.5) / k, atol=0.4 / k)


def test_answers_are_spread_along_an_equality_and_under_a_cap_together(given):
    def constraint(x, y):
        return torch.stack([y[..., 1] - y[..., 2], y[..., 2].relu()], -1)

    designs = given.predict([[0.1, np.nan]], 2, constraint)[0]
    np.testing.assert_allclose(designs[:, 1], designs[:, 2], atol=1e-4)
    np.testing.assert_allclose(np.sort(designs[:, 2]), [-0.75, -0.25], atol=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"simulator": "bent"}, "simulator must be a function"),
        ({"calls": 3}, "simulator must be a function if it or calls is given"),
        ({"simulator": bent, "calls": 0}, "calls must be a whole number"),
        ({"simulator": bent, "calls": 2.5}, "calls must be a whole number"),
        ({"simulator": lambda y: y}, r"simulator must .* shape \(4, 2\), got shape \(4, 3\)"),
        ({"simulator": lambda y: None}, r"simulator must .* got shape \(\)"),
        ({"simulator": lambda y: "done"}, "simulator must map a NumPy array"),
        ({"simulator": torch.sin}, "simulator must map a NumPy array"),
        ({"X": [[0.1, 0.2], [np.nan, np.nan]]}, "row 1 is all NaN"),
        ({"X": [[np.nan, np.inf]]}, "X has an infinite value .* column 1"),
        ({"X": [[None, "high"]]}, "column 1 of X holds text"),
    ],
)
def test_mistakes_are_named(given, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        given.predict(**{"X": [[0.1, 0.2]]} | options)


def test_the_training_rows_may_not_hold_nan():
    with pytest.raises(ValueError, match="X has a missing value"):
        fitted(lambda y: plane(y) * [1, np.nan])
