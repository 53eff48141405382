import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import one_hot

import spenlib as sl
from spenlib.descent import annealing, search
from spenlib.energies.autodiff import landscape_of
from spenlib.randomness import seeded


def model_of(energy, dim, domain, **options):
    starts = sl.UniformStarts(2, dim)
    return sl.RandomizedSPEN(energy, starts, sl.MirrorDescent(3), domain=domain, **options).eval()


def quadratic(dim, seed, scale=1.0):
    weight = torch.randn(dim, dim, generator=seeded(seed))
    return lambda x, y: scale * (y * (y @ weight.to(y) / 2 - x[:, None])).sum(-1)


def corners(domain, length):
    labels = torch.tensor(list(itertools.product(range(domain.classes), repeat=length)))
    return domain.corner(labels, torch.empty(0))


def find(model, x, k, **options):
    return model.search(x, k, generator=seeded(0), progress=False, **options)


DOMAINS = st.sampled_from([sl.Simplex(3), sl.Box(), sl.Box(-1, 2)])


@settings(max_examples=12)
@given(DOMAINS, st.integers(0, 99), st.sampled_from([1e-4, 1.0, 1e5]))
def test_the_lowest_answers_are_those_of_enumeration(domain, seed, scale):
    every = corners(domain, 4)
    dim, x = every.shape[1], torch.randn(3, every.shape[1], generator=seeded(seed + 100))
    energy = quadratic(dim, seed, scale)
    expected, order = energy(x, every.expand(3, -1, -1)).topk(3, largest=False)
    found, energies = find(model_of(energy, dim, domain), x, 3, steps=60)
    torch.testing.assert_close(energies / scale, expected / scale)
    assert found.equal(every[order])


@given(DOMAINS, st.integers(0, 99))
def test_conditionals_from_slopes_are_exact_for_a_quadratic_energy(domain, seed):
    like, classes = corners(domain, 3)[0], domain.classes
    x = torch.randn(2, len(like), generator=seeded(seed))
    landscape = landscape_of(quadratic(len(like), seed), x, like.expand(2, 1, -1))
    problem = annealing.Labels(landscape, domain, like)
    labels = torch.randint(classes, (2, 4, 3), generator=seeded(seed))
    with torch.no_grad():
        curvature = annealing.curvature_terms(problem, labels)
        found = annealing.conditionals(labels, problem.slopes(labels), curvature)
    for label in range(3):
        changed = [labels.index_fill(-1, torch.tensor(label), c) for c in range(classes)]
        expected = torch.stack([problem.energy(one) for one in changed])
        torch.testing.assert_close(
            found[..., label].diff(dim=0), expected.diff(dim=0), atol=1e-4, rtol=0
        )


def test_sums_of_rows_give_the_pairwise_energy_and_its_slopes(g):
    energy, x = sl.PairwiseEnergy(12), torch.randn(2, 12, generator=g)
    energy.weight.data.normal_(generator=g)
    labels, domain = torch.randint(3, (2, 5, 4), generator=g), sl.Simplex(3)
    sparse = annealing.Labels(energy.condition(x), domain, x[0])
    dense = sparse._replace(landscape=sparse.landscape._replace(sparse=None))
    assert sparse.landscape.sparse
    torch.testing.assert_close(sparse.energy(labels), dense.energy(labels))
    torch.testing.assert_close(sparse.slopes(labels), dense.slopes(labels))


def test_a_subclass_that_replaces_the_formula_is_searched_by_its_own(g):
    class Reversed(sl.PairwiseEnergy):
        def condition(self, x):
            inner = super().condition(x)
            return inner._replace(
                energy=lambda y: -inner.energy(y), gradient=lambda y: -inner.gradient(y)
            )

    x, domain = torch.randn(2, 6, generator=g), sl.Simplex(3)
    found, _ = find(model_of(Reversed(6), 6, domain), x, 1, steps=20)
    assert torch.equal(found[:, 0], domain.round(-x))


def test_confident_labels_get_their_runners_up(g):
    x = torch.randn(4, 10, generator=g).sign() * (3 + 0.3 * torch.rand(4, 10, generator=g))
    expected = (-x @ corners(sl.Box(), 10).T).topk(20, largest=False).values
    model = model_of(sl.PairwiseEnergy(10), 10, sl.Box())
    torch.testing.assert_close(find(model, x, 20, starts=4, steps=1)[1], expected)


def test_a_slope_that_is_infinite_at_the_corners_is_refused():
    model = model_of(lambda x, y: y.sqrt().sum(-1), 4, sl.Box())
    with pytest.raises(ValueError, match="not finite there"):
        find(model, torch.ones(1, 1), 2)


def test_an_energy_that_is_not_quadratic_is_searched_too(g):
    energy, domain = sl.MLPEnergy(2, 12, generator=g), sl.Simplex(3)
    x, every = torch.randn(4, 2, generator=g), corners(domain, 4)
    expected = energy(x, every.expand(4, -1, -1)).topk(2, largest=False).values
    torch.testing.assert_close(find(model_of(energy, 12, domain), x, 2)[1], expected)


def test_labels_that_all_pull_on_each_other_still_settle(g):
    def ten_best(x, y):
        return 2 * (y.sum(-1) - 10) ** 2 - (x[:, None] * y).sum(-1)

    x = torch.randn(3, 100, generator=g)
    found, energies = find(model_of(ten_best, 100, sl.Box()), x, 1, starts=64)
    assert (found.sum(-1) == 10).all()
    assert (energies[:, 0] < 1.5 - x.topk(10).values.sum(1)).all()


def test_there_are_no_copies_and_the_rest_is_padding(monkeypatch):
    monkeypatch.setattr(search, "_CPU_ENTRIES", 64)  # Several rounds, and one input at a time.
    model = model_of(sl.PairwiseEnergy(4), 4, sl.Simplex(2))
    found, energies = find(model, torch.zeros(2, 4), 6, starts=40, steps=12)
    assert energies.tolist() == [[0, 0, 0, 0, torch.inf, torch.inf]] * 2
    assert all(len(one[:4].unique(dim=0)) == 4 and not one[4:].any() for one in found)


def test_a_rule_is_learned_and_unseen_answers_are_listed():
    # Four labels must all differ. Training shows 16 of the 24 orders.
    orders = torch.tensor(list(itertools.permutations(range(4))))
    y = one_hot(orders[torch.randperm(24, generator=seeded(0))[:16]]).flatten(1).repeat(20, 1)
    x = y * (torch.rand(len(y), 4, generator=seeded(1)) < 0.3).repeat_interleave(4, 1)
    entry = torch.arange(16)
    ties = (entry[:, None] % 4 == entry % 4) + 2 * (entry[:, None] // 4 == entry // 4)
    model = model_of(sl.PairwiseEnergy(16, ties), 16, sl.Simplex(4))
    sl.train(model, (x, y), steps=100, generator=seeded(2), progress=False)
    found, energies = find(model, torch.zeros(1, 16), 25, steps=30)
    assert sorted(found[0, :24].view(24, 4, 4).argmax(-1).tolist()) == orders.tolist()
    assert energies[0, 23] - energies[0, 0] < 1e-4 < 0.3 < energies[0, 24] - energies[0, 0]
    few = find(model, torch.zeros(1, 16), 25, starts=4, steps=0)[1]
    assert few.isfinite().sum() <= 4


def test_a_trained_model_searches_larger_outputs(device):
    class Neighbours(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(2, 2))

        def forward(self, x, y):
            labels = y.unflatten(-1, (-1, 2))
            return (labels[:, :, :-1] @ self.weight * labels[:, :, 1:]).sum((-1, -2))

    y = one_hot(torch.tensor([[0, 1, 0, 1], [1, 0, 1, 0]])).flatten(1).float().to(device)
    model = model_of(Neighbours(), 8, sl.Simplex(2)).to(device)
    sl.train(model, (y[:, :1] * 0, y), steps=30, generator=seeded(0), progress=False)
    found, _ = find(model, y[:1, :1], 2, dim=24, starts=32)
    assert sorted(found[0, :, ::2].tolist()) == [[0, 1] * 6, [1, 0] * 6]


def test_an_encoder_runs_once_and_the_global_generator_is_left_alone(dtype):
    encoder, calls = nn.Linear(2, 6), []
    encoder.register_forward_hook(lambda *_: calls.append(1))
    model = model_of(sl.PairwiseEnergy(6), 6, sl.Simplex(3), encoder=encoder).to(dtype)
    x, before = torch.ones(1, 2, dtype=dtype), torch.get_rng_state()
    found, energies = find(model, x, 1, steps=15)
    assert len(calls) == 1
    assert torch.get_rng_state().equal(before)
    assert found.dtype == dtype
    assert found[:, 0].equal(model.domain.round(encoder(x)))
    torch.testing.assert_close(energies, model.energy(encoder(x), found))


def test_forbidden_answers_are_left_out_and_nan_is_refused():
    def with_first(value):
        energy = lambda x, y: y.square().sum(-1) + torch.where(y[..., 0] == 1, value, 0.0)  # noqa: E731
        return find(model_of(energy, 2, sl.Box()), torch.ones(1, 1), 4, steps=40)

    found, energies = with_first(torch.inf)
    assert energies[0].tolist() == [0, 1, torch.inf, torch.inf]
    assert not found[..., 0].any()
    with pytest.raises(ValueError, match="NaN"):
        with_first(torch.nan)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 0}, ValueError, "^k must be"),
        ({"k": 10**12}, MemoryError, "k=1000000000000"),
        ({"starts": 0}, ValueError, "^starts must be"),
        ({"steps": -1}, ValueError, "^steps must be"),
        ({"dim": 5}, ValueError, "do not divide"),
        ({"dim": 6}, ValueError, "y_dim=4"),
        ({"x": torch.full((1, 4), torch.nan)}, ValueError, "x must be finite"),
    ],
)
def test_bad_input_is_named(options, error, message):
    model = model_of(sl.PairwiseEnergy(4), 4, sl.Simplex(2))
    with pytest.raises(error, match=message):
        find(model, **{"x": torch.ones(1, 4), "k": 1} | options)
