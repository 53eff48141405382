"""Every public function and module works on a device, and gives what it gives on the CPU."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import spenlib as sl
from spenlib.experiments import clusters
from spenlib.randomness import gumbel, normal, seeded, uniform
from tests.devices.pretend import tensors_in

# Each case takes a device and a generator, and returns tensors that must be on that device.
CASES = {}


def case(**variants):
    def register(function):
        for name, variant in variants.items():
            CASES[f"{function.__name__}, {name}"] = functools.partial(function, variant)
        if not variants:
            CASES[function.__name__] = function
        return function

    return register


def data(device, *shapes):
    generator = seeded(1)
    return [torch.rand(shape, generator=generator).to(device) for shape in shapes]


def fit(model, tensors, g, **options):
    sl.train(model, tensors, steps=2, batch_size=4, generator=g, progress=False, **options)
    return list(model.parameters())


def gradient(loss, scores):
    return loss, torch.autograd.grad(loss, scores)


def bowl(x, y):
    return 20 * (y - x[:, None, :2]).square().sum(-1)


class Bowl(sl.ClosedFormEnergy):
    def condition(self, x):
        return sl.Landscape(lambda y: bowl(x, y), lambda y: 40 * (y - x[:, None, :2]))


@case(uniform=uniform, normal=normal, gumbel=gumbel)
def draws(draw, device, g):
    return draw((3, 2), torch.empty(0, device=device), g) + 0


@case(
    gmm=lambda g: {"energy": sl.GMMEnergy(3, 2, generator=g)},
    hyper=lambda g: {"energy": sl.HyperEnergy(3, 2, 4, generator=g)},
    own=lambda g: {"energy": bowl},
    closed_form=lambda g: {"energy": Bowl(2)},
    stratified=lambda g: {"starts": sl.StratifiedStarts(2, 2, region=sl.Gaussian([0, 1], 2))},
    learned=lambda g: {"starts": sl.LearnedStarts(3, 2, x_dim=3, generator=g)},
    langevin=lambda g: {"optimizer": sl.Langevin(2)},
    leapfrog=lambda g: {"optimizer": sl.Leapfrog(2)},
    gauss_newton=lambda g: {
        "energy": sl.ResidualEnergy(lambda y: y.cumsum(-1).repeat(1, 2)[:, :3].sin()) + bowl,
        "optimizer": sl.GaussNewton(2),
    },
    box=lambda g: {"domain": sl.Box([-1, 0], 2)},
    simplex=lambda g: {"domain": sl.Simplex(2)},
)
def spen(change, device, g):
    x, y = data(device, (6, 3), (6, 2, 2))
    parts = {
        "energy": sl.MLPEnergy(3, 2, 4, generator=g),
        "starts": sl.UniformStarts(3, 2),
        "optimizer": sl.GradientDescent(2, momentum=0.5),
    }
    model = sl.RandomizedSPEN(**parts | change(g)).to(device)
    weights = fit(model, (x, y), g, validation=(x, y))
    found = model(x, generator=g)
    chosen = model.select(x, lambda points: points.sum(-1).argmin(1, True), generator=g)
    rounded = model.domain.round(found) if model.domain else []
    return weights, found, chosen, rounded, model(x, generator=g, trajectory=True)


@case(simplex=lambda: sl.Simplex(3), box=lambda: sl.Box(-1, 1))
def labels(make, device, g):
    domain, (x,) = make().to(device), data(device, (6, 6))
    energy = sl.PairwiseEnergy(6, torch.arange(36).view(6, 6) % 11)
    model = sl.RandomizedSPEN(energy, sl.UniformStarts(3, 6), sl.MirrorDescent(2), domain=domain)
    weights = fit(model.to(device), (x, domain.round(domain.box.place(x))), g)
    return weights, model.search(x, 2, starts=32, steps=15, generator=g, progress=False)


@case()
def many_axes(device, g):
    x, y = data(device, (12, 3), (12, 20))
    model = sl.RandomizedSPEN(sl.HyperEnergy(3, 20, 4, generator=g), sl.StratifiedStarts(4, 20))
    fit(model.to(device), (x, y), g)
    return model(x, generator=g)


@case()
def line_search(device, g):
    model = sl.RandomizedSPEN(bowl, sl.UniformStarts(3, 2), sl.LineSearch(3)).to(device).eval()
    return model(*data(device, (4, 3)), generator=g)


@case(descent=sl.GradientDescent, search=sl.LineSearch, gauss_newton=sl.GaussNewton)
def steering(optimizer, device, g):
    x, start = data(device, (4, 2), (4, 5, 2))
    energy, domain = sl.ResidualEnergy(torch.sin), sl.Periodic()
    model = sl.RandomizedSPEN(energy, sl.UniformStarts(3, 2), optimizer(2), domain=domain)
    found = model.to(device)(x, start=start, constraint=lambda x, y: (y - 0.5).relu())
    return found, domain.cost(found, start)


@case(free=lambda: None, box=sl.Box)
def hmc(domain, device, g):
    x, start = data(device, (2, 3), (2, 4, 2))
    found, info = sl.sample_hmc(bowl, x, start, draws=8, warmup=30, domain=domain(), generator=g)
    assert isinstance(info, sl.HMCInfo)
    assert len(info.rhat()) == len(info.ess()) == 2
    return found, info.acceptance, info.step_size


@case(free=lambda: None, box=sl.Box)
def likelihood(domain, device, g):
    x, y = data(device, (6, 3), (6, 2))
    energy, (start,) = sl.GMMEnergy(3, 2, generator=g), data("cpu", (6, 2, 2))
    learner = sl.StochasticMLE(energy, start, domain=domain(), draws=2, warmup=2).to(device)
    return fit(learner, (x, y, torch.arange(6, device=device)), g), learner.chains


@case()
def heads(device, g):
    x, y = data(device, (6, 3), (6, 2))
    model = sl.KHeads(3, 2, 3, 4, generator=g).to(device)
    history = sl.train(model, (x, y), steps=2, generator=g, progress=False)
    assert isinstance(history, sl.History)
    return model(x)


@case()
def costs(device, g):
    found, y, weights = data(device, (4, 3, 2), (4, 5, 2), (4, 3))
    return (
        [sl.oracle_cost(found, y, **{aid: 0.1}) for aid in ("relax", "temperature", "diversity")],
        sl.squared_distance(found, y[:, :3]),
        sl.win_shares(found, y),
        sl.minimum_bayes_risk(found),
        sl.minimum_bayes_risk(found, weights=weights),
    )


class Signs(sl.Structure):
    def solve(self, scores):
        return (scores > 0).to(scores.dtype)


@case(
    categorical=(sl.Categorical, (4,)),
    top_k=(lambda: sl.TopK(2), (4,)),
    matching=(sl.Matching, (3, 4)),
    padded=(lambda: sl.Matching(rows=[2, 3]), (3, 4)),
    chain=(sl.Chain, (3, 3, 2)),
    lengths=(lambda: sl.Chain(lengths=[2, 3]), (3, 3, 2)),
    binary=(sl.Binary, (4,)),
    path=(lambda: sl.ShortestPath.grid(2, 3), (7,)),
    own=(Signs, (4,)),
)
def discrete(kind, device, g):
    structure, shape = kind[0](), kind[1]
    scores, costs, sets, x = data(device, (2, *shape), (2, *shape), (2, 3, *shape), (2, 5))
    sets.view(-1)[0] = -1e9
    scores, sets = scores.requires_grad_(), sets.requires_grad_()
    module = sl.DirectLoss(structure, sl.NoiseScale(5), samples=2).to(device)
    oracle = sl.OracleDirectLoss(structure, sl.NoiseScale(5)).to(device)
    return [
        structure.argmax(scores),
        structure.argmax(sets),
        sl.k_best(scores, structure, 3),
        sl.k_best(sets, structure, 2),
        sl.distinct_argmax(sets, structure),
        sl.sample_perturbed(scores, structure, x[:, 0], 2, generator=g),
        gradient(sl.direct_loss(scores, costs, structure, generator=g), scores),
        gradient(module(scores, costs, x, generator=g), [scores, *module.parameters()]),
        gradient(sl.oracle_direct_loss(sets, costs, structure, relax=0.1, generator=g), sets),
        gradient(oracle(sets, costs, x, generator=g), [sets, *oracle.parameters()]),
    ]


class Hamming(sl.Loss):
    def __init__(self, truth):
        self.truth = truth.float()

    def __call__(self, y):
        return (y - self.truth).abs().sum(1)

    def argmax(self, scores, epsilon, structure):
        return structure.argmax(scores + epsilon * (1 - 2 * self.truth))


@case(
    f1=(sl.F1Loss, sl.Binary),
    f1_of_one=(sl.F1Loss, sl.Categorical),
    own=(Hamming, sl.Binary),
    any=(lambda truth: sl.AnyLoss(Hamming(truth), k=4), sl.Binary),
)
def loss_objects(kind, device, g):
    truth, scores, sets = data(device, (3, 5), (3, 5), (3, 2, 5))
    loss, structure = kind[0](truth > 0.5), kind[1]()
    scores, sets = scores.requires_grad_(), sets.requires_grad_()
    return [
        loss(loss.argmax(scores, -2.0, structure)),
        gradient(sl.direct_loss(scores, loss, structure, generator=g), scores),
        gradient(sl.oracle_direct_loss(sets, loss, structure, generator=g), sets),
    ]


@case()
def tagger(device, g):
    unary, pairs, start, end = data(device, (2, 3, 4), (4, 4), (4,), (4,))
    tags = torch.tensor([[0, 3, 1], [2, 2, -100]]).to(device)
    chain, pairs = sl.Chain(mask=tags >= 0), pairs.masked_fill(pairs < 0.2, -torch.inf)
    scores = chain.scores(unary, pairs, start=start - 1e9 * (start < 0.2), end=end).requires_grad_()
    wrong = sl.AnyLoss(lambda y: (chain.to_tags(y) != tags).sum(1).tolist(), k=20)
    return [
        gradient(chain.log_partition(scores).sum(), scores),
        gradient(chain.log_likelihood(scores, tags).sum(), scores),
        chain.hamming_costs(tags, 4),
        chain.from_tags(tags, 4),
        chain.to_tags(wrong.argmax(scores, -2.0, chain)),
        gradient(sl.direct_loss(scores, wrong, chain, generator=g), scores),
    ]


@case()
def routes(device, g):
    costs, guess = data(device, (2, 7), (2, 7))
    town, scores = sl.ShortestPath.grid(2, 3, directed=False), (-guess).requires_grad_()
    loss = sl.direct_loss(scores, costs, town, samples=4, generator=g)
    return town.argmax(scores), sl.k_best(scores, town, 5), gradient(loss, scores)


@case()
def relaxations(device, g):
    (scores,) = data(device, (2, 4, 4))
    return (
        sl.gumbel_sinkhorn(scores, generator=g),
        sl.neural_sort(scores[:, 0], 2, sigma=1.0, generator=g),
        sl.relaxed_subsample(scores[:, 0], 2, generator=g),
    )


@case()
def mixture(device, g):
    return sl.datasets.ConditionalMixture().targets(*data(device, (4, 5)), 3, generator=g)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("own_generator", [False, True], ids=["CPU generator", "own generator"])
@pytest.mark.parametrize("name", CASES)
def test_a_device_gives_the_cpus_results(name, own_generator, pretend):
    expected = list(tensors_in(CASES[name]("cpu", seeded(0))))
    with pretend:
        generator = pretend.generator(0) if own_generator else seeded(0)
        found = list(tensors_in(CASES[name](pretend.device, generator)))
        assert {tensor.device for tensor in found} == {pretend.device}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_real_gpu_gives_the_cpus_results(name, gpu):
    expected = list(tensors_in(CASES[name]("cpu", seeded(0))))
    found = list(tensors_in(CASES[name](gpu, seeded(0))))
    assert {tensor.device for tensor in found} == {torch.empty(0, device=gpu).device}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_generator_on_a_real_gpu_is_the_only_source_there(name, gpu):
    def run():
        torch.manual_seed(0)  # Some cases build a module with no generator.
        before = torch.get_device_module(gpu).get_rng_state(gpu)
        found = list(tensors_in(CASES[name](gpu, torch.Generator(gpu).manual_seed(0))))
        assert torch.equal(torch.get_device_module(gpu).get_rng_state(gpu), before)
        return found

    torch.testing.assert_close(run(), run(), rtol=1e-3, atol=1e-4)


def test_the_estimators_train_on_a_real_gpu(gpu, tmp_path):
    y = np.random.default_rng(0).uniform(-2, 2, (500, 1))
    for kind in (sl.SetRegressor, sl.InverseRegressor):
        model = kind(k=2, max_steps=300, device=gpu, random_state=0).fit(y**2, y)
        found = model.predict([[1.0]])
        np.testing.assert_allclose(np.sort(found.ravel()), [-1, 1], atol=0.15)
        model.save(tmp_path / "model")
        np.testing.assert_allclose(kind.load(tmp_path / "model").predict([[1.0]]), found, atol=1e-3)


def test_the_estimator_trains_on_a_device(pretend, tmp_path):
    X = np.random.default_rng(0).uniform(-1, 1, (60, 2))
    options = {"k": 2, "width": 8, "max_steps": 4, "random_state": 0}
    expected = sl.SetRegressor(**options).fit(X, X[:, 0] ** 2)
    with pretend:
        model = sl.SetRegressor(**options, device=pretend.device.type).fit(X, X[:, 0] ** 2)
        model.save(tmp_path / "model")
        found, chances = model.predict(X), model.predict_proba(X)
    np.testing.assert_allclose(found, expected.predict(X), atol=1e-3)
    np.testing.assert_allclose(chances, expected.predict_proba(X), atol=1e-3)
    np.testing.assert_allclose(sl.SetRegressor.load(tmp_path / "model").predict(X), found)


def test_the_inverse_estimator_trains_on_a_device(pretend):
    y = np.random.default_rng(0).uniform(-1, 1, (60, 2))
    X, options = y[:, :1] + y[:, 1:], {"k": 2, "width": 8, "max_steps": 10, "random_state": 0}
    expected = sl.InverseRegressor(**options).fit(X, y).predict(X)
    with pretend:
        found = sl.InverseRegressor(**options, device=pretend.device.type).fit(X, y).predict(X)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("method", ["E2E", "SMLE", "heads"])
def test_the_recipe_of_table_1_trains_on_a_device(method, pretend):
    with pretend:
        model, _ = clusters.fit(method, "GMM", steps=1, device=pretend.device.type)
        assert {weights.device for weights in model.parameters()} == {pretend.device}


def test_no_public_name_is_left_out():
    driven = set(re.findall(r"\bsl\.(\w+)", Path(__file__).read_text("utf-8")))
    assert not set(sl.__all__) - driven
