"""Mirror descent, and the term of the loss that teaches an energy to rank."""

import math

import pytest
import torch
from torch.nn.functional import one_hot

import spenlib as sl
from spenlib.randomness import seeded


def pairwise(dim, domain, k=4, optimizer=None, **options):
    energy = sl.PairwiseEnergy(dim)
    energy.weight.data.normal_(generator=seeded(1))
    optimizer = optimizer or sl.MirrorDescent(3, step_size=0.7, decay=0.5)
    return sl.RandomizedSPEN(energy, sl.UniformStarts(k, dim), optimizer, domain=domain, **options)


@pytest.mark.parametrize("kind", ["simplex", "box"])
def test_mirror_descent_is_its_recurrence(kind, g):
    simplex = kind == "simplex"
    model = pairwise(6, sl.Simplex(3) if simplex else sl.Box(-5, 15)).eval()
    x, unit = torch.randn(2, 6, generator=g), 0.1 + 0.8 * torch.rand(2, 4, 6, generator=g)
    place = (lambda z: z.view(2, 4, 2, 3).softmax(-1).flatten(2)) if simplex else torch.sigmoid
    z = unit.log() if simplex else unit.logit()
    for _ in range(3):
        z = 0.5 * z - 0.7 * (place(z) @ model.energy.matrix() - x[:, None])
    low, width = (0, 1) if simplex else (-5, 20)
    torch.testing.assert_close(model(x, start=low + width * unit), low + width * place(z))


def test_the_ranking_term_is_the_cross_entropy_against_wrong_ends(g):
    model = pairwise(4, sl.Simplex(2), k=6)
    x = torch.randn(5, 4, generator=g)
    y = one_hot(torch.randint(2, (5, 2, 2), generator=g)).flatten(2).float()
    ends, terms = model(x, generator=seeded(2)), []
    for item, targets, answers in zip(x, y, model.domain.round(ends), strict=True):
        wrong = [one for one in answers if not any(one.equal(target) for target in targets)]
        for target in targets:
            energies = model.energy(item[None], torch.stack([target, *wrong])[None])[0]
            terms.append(-(-energies).log_softmax(0)[0])
    oracle, term = sl.oracle_cost(ends, y), torch.stack(terms).mean()
    assert term > 0.1
    for options, expected in [({}, oracle + 6 * term), ({"ranking": 0.5}, oracle + term / 2)]:
        torch.testing.assert_close(model.loss(x, y, generator=seeded(2), **options), expected)
    torch.testing.assert_close(model.eval().loss(x, y, generator=seeded(2)), oracle)


def test_probabilities_and_a_box_with_gradient_descent_are_not_ranked(g):
    x, corners = torch.randn(5, 4, generator=g), torch.tensor([[1.0, 0, 0, 1]]).expand(5, 4)
    for model, y in [
        (pairwise(4, sl.Simplex(2)), 0.2 + 0.6 * corners),
        (pairwise(4, sl.Box(), optimizer=sl.GradientDescent(2)), corners),
    ]:
        expected = sl.oracle_cost(model(x, generator=seeded(2)), y)
        torch.testing.assert_close(model.loss(x, y, generator=seeded(2)), expected)


def test_the_loss_follows_the_units_of_the_labels_and_of_the_cost(g):
    x, y = torch.randn(9, 4, generator=g), torch.randint(2, (9, 4), generator=g)
    expected = pairwise(4, sl.Box()).loss(x, y, generator=seeded(2))
    wide = pairwise(4, sl.Box(-50, 50)).loss(x, 100 * y - 50, generator=seeded(2))
    dear = pairwise(4, sl.Box()).loss(
        x, y, generator=seeded(2), cost=lambda a, b: 1e4 * (sl.squared_distance(a, b) - 3)
    )
    torch.testing.assert_close([wide / 1e4, dear / 1e4 + 3], [expected] * 2, rtol=1e-4, atol=0)


def test_a_cost_that_is_infinite_at_corners_still_trains(g):
    model, y = pairwise(4, sl.Simplex(2)), torch.tensor([[1.0, 0, 0, 1]]).expand(9, 4)
    loss = model.loss(torch.randn(9, 4, generator=g), y, cost=lambda p, y: -(y * p.log()).sum(-1))
    loss.backward()
    assert math.isfinite(loss.item() + model.energy.weight.grad.sum())


@pytest.mark.parametrize(
    ("domain", "y", "message"),
    [
        (sl.Simplex(2), [[1, 0, 0, 1], [1, 1, 0, 1]], "one-hot"),
        (sl.Simplex(2), [[1, 0, 0, 0], [1, 0, 0, 1]], "one-hot"),
        (sl.Simplex(2), [[2, -1, 0, 1]] * 2, "one-hot"),
        (sl.Simplex(2), [[0, 1]] * 2, r"y must have shape \(2, 4\)"),
        (sl.Box(), [[1, -1, 1, 1]] * 2, "y must lie in the domain"),
    ],
)
def test_wrong_labels_are_refused(domain, y, message):
    with pytest.raises(ValueError, match=message):
        sl.train(pairwise(4, domain), (torch.ones(2, 4), torch.tensor(y)), progress=False)


def test_what_needs_labels_says_so():
    with pytest.raises(ValueError, match="MirrorDescent works on labels"):
        pairwise(4, None)
    model = pairwise(4, None, optimizer=sl.GradientDescent(1))
    with pytest.raises(ValueError, match="ranking works on labels"):
        model.loss(torch.ones(9, 4), torch.rand(9, 4), ranking=1.0)
    with pytest.raises(ValueError, match="search works on labels"):
        model.search(torch.ones(9, 4), 2)
