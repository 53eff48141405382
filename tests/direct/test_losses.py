"""Losses that are not linear: F1, and a user's own."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import spenlib as sl
from spenlib.randomness import seeded
from tests.structures import enumeration as every
from tests.structures.enumeration import random_scores, totals

seeds = st.integers(0, 9999)
epsilons = st.sampled_from([-100, -8, -2, -0.3, 0.3, 2, 8, 100])


def f1_losses(truth, solutions):
    sizes = solutions.flatten(1).sum(1) + truth.sum()
    return 1 - (2 * (solutions * truth).flatten(1).sum(1) / sizes).where(sizes > 0, 1)


class Listed:
    """A user's loss: `scale` times 1 - F1, maximised by trying every solution."""

    def __init__(self, truth, solutions, scale=1):
        self.truth, self.solutions, self.scale = truth, torch.stack(solutions), scale

    def __call__(self, y):
        pairs = zip(self.truth, y, strict=True)
        return self.scale * torch.cat([f1_losses(truth, one[None]) for truth, one in pairs])

    def objectives(self, scores, epsilon, solutions):
        weight, items = epsilon * self.scale, zip(scores, self.truth, solutions, strict=True)
        return torch.stack([totals(s, y) + weight * f1_losses(t, y) for s, t, y in items])

    def argmax(self, scores, epsilon, structure):
        options = [self.solutions] * len(scores)
        return self.solutions[self.objectives(scores, epsilon, options).argmax(1)]


def labels(shape, seed):
    """Truths of every density, the first of them empty."""
    density = torch.linspace(0, 1, shape[0]).view(-1, *[1] * (len(shape) - 1))
    return torch.rand(shape, generator=seeded(seed + 1)) < density


def test_the_value_is_that_of_scikit_learn(g):
    truth, y = labels((9, 6), 0), (torch.rand(9, 4, 6, generator=g) < 0.3).float()
    y[:2, 0] = 0
    pairs = zip(truth, y, strict=True)
    expected = [[1 - f1_score(t, one, zero_division=1) for one in ys] for t, ys in pairs]
    torch.testing.assert_close(sl.F1Loss(truth)(y), torch.tensor(expected))
    torch.testing.assert_close(
        sl.F1Loss(truth.long())(y[:, 0].bool()), torch.tensor(expected)[:, 0]
    )


@pytest.mark.parametrize(
    ("structure", "solutions"),
    [
        (sl.Binary(), every.subsets(1)),
        (sl.Binary(), every.subsets(8)),
        (sl.Binary(), [one.view(2, 2) for one in every.subsets(4)]),
        (sl.TopK(2), every.subsets(6, 2)),
        (sl.Matching(), every.matchings(2, 3)),
    ],
)
@given(epsilons, seeds)
def test_the_maximiser_agrees_with_enumeration(structure, solutions, epsilon, seed):
    scores = random_scores((6, *solutions[0].shape), seed)
    scores = scores if isinstance(structure, sl.Binary) else scores.maximum(solutions[0].log())
    truth = labels(scores.shape, seed)
    listed, found = Listed(truth, solutions), sl.F1Loss(truth).argmax(scores, epsilon, structure)
    both = torch.stack([found, listed.argmax(scores, epsilon, structure)], 1)
    torch.testing.assert_close(*listed.objectives(scores, epsilon, both).T)
    assert (found[:, None] == listed.solutions).flatten(2).all(2).any(1).all()


@given(st.integers(20, 200), epsilons, seeds)
def test_halving_agrees_with_trying_both_counts(size, epsilon, seed):
    scores, truth = (
        torch.randn(5, size, generator=seeded(seed)).double() / 9,
        labels((5, size), seed),
    )
    loss = sl.F1Loss(truth)
    found = loss.argmax(scores, epsilon)
    for s, t, value in zip(
        scores, truth, (found * scores).sum(1) + epsilon * loss(found), strict=True
    ):
        hit, wrong = (torch.cat([s[:1] * 0, -(-s[m]).sort()[0]]).cumsum(0) for m in (t, ~t))
        a, b = torch.arange(len(hit)).double()[:, None], torch.arange(len(wrong))
        f1 = (2 * a / (a + b + t.sum())).nan_to_num(1)
        torch.testing.assert_close(value, (hit[:, None] + wrong + epsilon * (1 - f1)).max())


def test_both_gradients_match_their_closed_forms(g):
    scores, truth = torch.tensor([[0.5, -1, 0.2]]).double(), torch.tensor([[1, 1, 0]])
    every_y = torch.stack(every.subsets(3))
    exact = scores.clone().requires_grad_(), torch.ones(1).double().requires_grad_()
    expected_loss = (every_y @ exact[0][0] / exact[1]).softmax(0) @ f1_losses(truth[0], every_y)
    loss = sum(
        sl.direct_loss(exact[0], sl.F1Loss(truth), sl.Binary(), exact[1], e, 300_000, generator=g)
        for e in (-0.3, 0.3)
    )
    assert loss.item() / 2 == pytest.approx(expected_loss.item(), abs=0.003)
    found, expected = (torch.autograd.grad(one, exact) for one in (loss / 2, expected_loss))
    torch.testing.assert_close(found, expected, atol=0.005, rtol=0)


def every_use(scores, loss, epsilon):
    scores, results = scores.clone().requires_grad_(), []
    sets, arguments = torch.stack([scores, scores / 2], 1), (sl.Binary(), 1.0, epsilon, 3)
    for value in (
        sl.direct_loss(scores, loss, *arguments, generator=seeded(1)),
        sl.DirectLoss(*arguments)(scores, loss, generator=seeded(1)),
        sl.oracle_direct_loss(sets, loss, *arguments, relax=0.1, generator=seeded(1)),
        sl.OracleDirectLoss(*arguments)(sets, loss, generator=seeded(1)),
    ):
        results += [value.detach(), *torch.autograd.grad(value, scores, retain_graph=True)]
    assert all(one.any() for one in results)
    return results


@pytest.mark.parametrize("epsilon", [None, -5.0])
@pytest.mark.parametrize("scale", [1, 1e-9, 1e9])
def test_a_users_loss_works_like_f1_in_any_units(epsilon, scale, g):
    scores, truth = torch.randn(8, 4, generator=g).double(), labels((8, 4), 0)
    own = every_use(scores, Listed(truth, every.subsets(4), scale), epsilon and epsilon / scale)
    expected = every_use(scores, sl.F1Loss(truth), epsilon)
    torch.testing.assert_close([one / scale for one in own], expected)


@pytest.mark.parametrize("epsilon", [None, -500.0])
@pytest.mark.parametrize("mask", [-1e9, torch.finfo(torch.float32).min])
def test_a_masked_label_stays_off_though_it_is_true(epsilon, mask, g):
    scores, truth = torch.randn(8, 4, generator=g), labels((8, 4), 0)
    masked, forbidden = (scores.index_fill(1, torch.tensor(0), v) for v in (mask, -math.inf))
    expected = every_use(forbidden, sl.F1Loss(truth), epsilon)
    assert not expected[1][:, 0].any()
    for loss in (sl.F1Loss(truth), Listed(truth, every.subsets(4))):
        torch.testing.assert_close(every_use(masked, loss, epsilon), expected)


@given(epsilons.filter(lambda epsilon: epsilon < 0), seeds)
@pytest.mark.filterwarnings("ignore:no solution changed")
def test_the_joint_step_of_two_score_sets_agrees_with_enumeration(epsilon, seed):
    sets = torch.randn(1, 2, 3, generator=seeded(seed)).double().requires_grad_()
    truth = labels((3, 3), seed)[seed % 3]
    joint = torch.stack([torch.stack(p) for p in itertools.product(every.subsets(3), repeat=2)])
    values = totals(sets.detach()[0], joint)
    losses = f1_losses(truth, joint.flatten(0, 1)).view(-1, 2).amin(1)
    change = joint[(values + epsilon * losses).argmax()] - joint[values.argmax()]
    sl.oracle_direct_loss(sets, sl.F1Loss(truth[None]), sl.Binary(), 0.0, epsilon).backward()
    torch.testing.assert_close(sets.grad[0], change / epsilon)


def test_training_at_the_defaults_reaches_the_truth(g):
    truth, scores = labels((6, 30), 0), torch.zeros(6, 30, requires_grad=True)
    adam = torch.optim.Adam([scores], 0.3)
    for _ in range(150):
        adam.zero_grad()
        sl.direct_loss(scores, sl.F1Loss(truth), sl.Binary(), generator=g).backward()
        adam.step()
    assert torch.equal(sl.Binary().argmax(scores).bool(), truth)


def any_f1(truth, k, scale=1):
    return sl.AnyLoss(lambda y: (scale * sl.F1Loss(truth)(y)).numpy(), k)


@pytest.mark.parametrize("epsilon", [None, -5.0])
@pytest.mark.parametrize(("scale", "mask"), [(1, 0), (1e-9, -math.inf), (1e9, -1e9)])
def test_any_loss_over_all_solutions_works_like_f1_in_any_units(epsilon, scale, mask, g):
    scores, truth = torch.randn(8, 4, generator=g).double(), labels((8, 4), 0)
    truth[:, 1] = True  # Then one solution alone has the least loss.
    scores[:, 0] += mask
    own = every_use(scores, any_f1(truth, 20, scale), epsilon and epsilon / scale)
    expected = every_use(scores, sl.F1Loss(truth), epsilon)
    torch.testing.assert_close([one / scale for one in own], expected)


@given(st.integers(2, 12), epsilons, seeds)
def test_any_loss_is_exact_once_the_kth_score_trails_by_epsilon_times_the_range(k, epsilon, seed):
    scores, truth = 2 * random_scores((6, 5), seed), labels((6, 5), seed)
    found = any_f1(truth, k).argmax(scores, epsilon, sl.Binary())
    both = torch.stack([found, sl.F1Loss(truth).argmax(scores, epsilon)], 1)
    mine, best = Listed(truth, every.subsets(5)).objectives(scores, epsilon, both).T
    _, values = sl.k_best(scores, sl.Binary(), k)
    exact = values[:, 0] - values[:, -1] >= abs(epsilon)
    torch.testing.assert_close(mine[exact], best[exact])
    assert (
        torch.stack([totals(s, y[None])[0] for s, y in zip(scores, found, strict=True)])
        >= values[:, -1] - 1e-9
    ).all()


@pytest.mark.parametrize("structure", [sl.Categorical(), every.brute_force(every.subsets(6, 1))])
def test_the_default_epsilon_of_any_loss_aims_at_the_lowest_loss_among_the_k_best(structure):
    scores = torch.tensor([[0.0, 1, 2, 3, 4, 5]], requires_grad=True)
    loss = sl.AnyLoss(lambda y: y @ torch.tensor([0.0, 9, 9, 1, 9, 3]), k=3)
    sl.direct_loss(scores, loss, structure, sigma=0.0).backward()
    torch.testing.assert_close(scores.grad, torch.tensor([[0, 0, 0, -1, 0, 1]]) / 1.5)


def test_any_loss_names_a_bad_argument():
    with pytest.raises(TypeError, match="function must be callable, got Tensor"):
        sl.AnyLoss(torch.ones(2))
    with pytest.raises(TypeError, match="function must return one loss for each batch item"):
        sl.AnyLoss(lambda y: None)(torch.ones(2, 3))
    for k in (1, 2.5):
        with pytest.raises(ValueError, match="k must be a whole number of at least 2"):
            sl.AnyLoss(torch.sum, k)
    for function, message in [(torch.sum, "one value for each"), (lambda y: 1 / y[:, 0], "finite")]:
        with pytest.raises(ValueError, match=message):
            sl.direct_loss(torch.zeros(2, 3), sl.AnyLoss(function), sl.Binary())


def test_bad_losses_name_their_fault():
    scores, truth = torch.zeros(2, 3), torch.ones(2, 3)
    with pytest.raises(ValueError, match="only 0s and 1s, but does not in batch item 1"):
        sl.F1Loss(torch.tensor([[0, 1], [2, 0]]))
    with pytest.raises(ValueError, match=r"truth must have the shape of scores, \(2, 3\)"):
        sl.direct_loss(scores, sl.F1Loss(truth[:1]), sl.Binary())
    with pytest.raises(ValueError, match="For K score sets, use oracle_direct_loss"):
        sl.direct_loss(torch.zeros(2, 4, 3), sl.F1Loss(truth), sl.Binary())
    with pytest.raises(ValueError, match="y must hold labels from 0 to 1"):
        sl.F1Loss(truth)(scores - 3)
    with pytest.raises(TypeError, match="F1Loss needs the structure Binary"):
        sl.direct_loss(scores, sl.F1Loss(truth), lambda s: s > 0)
    for wrong in (sl.F1Loss, truth.numpy(), lambda y: y.sum(1)):
        with pytest.raises(TypeError, match="costs must be a torch.Tensor, or a loss object"):
            sl.direct_loss(scores, wrong, sl.Binary())
    for scale, message in [(math.nan, "value must be finite"), (truth.T, "one value for each")]:
        with pytest.raises(ValueError, match=message):
            sl.direct_loss(scores, Listed(truth, every.subsets(3), scale), sl.Binary())
