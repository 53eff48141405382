"""Compiling takes seconds a graph, so these models are tiny and share graphs where they can."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import spenlib as sl
from spenlib.energies.products import large_product
from spenlib.randomness import seeded
from spenlib.training import compiling

needs_compiler = pytest.mark.skipif(
    not any(map(shutil.which, ("g++", "clang++", "cl"))) and not os.environ.get("CI"),
    reason="no C++ compiler",
)
X, Y = sl.datasets.ConditionalMixture().sample(40, 3, generator=seeded(0))


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 2, generator=seeded(1)) / 9)

    def forward(self, x, y):
        return (y - (x @ self.weight)[:, None]).square().sum(-1) + y.tanh().sum(-1)


def hyper():
    return sl.HyperEnergy(5, 2, 8, region=sl.Box(-1, 2), generator=seeded(1))


def end_to_end(energy, optimizer=sl.GradientDescent, k=4):
    return sl.RandomizedSPEN(energy, sl.StratifiedStarts(k, 2), optimizer(2)), (X, Y), {}


def likelihood(energy):
    learner = sl.StochasticMLE(
        energy, Y.clamp(0, 1), domain=sl.Box(-1, 2), draws=2, warmup=2, steps=2
    )
    return learner, (X, Y, torch.arange(len(X))), {}


def own_optimizer():
    model = sl.KHeads(5, 2, 3, 4, encoder=nn.BatchNorm1d(5), generator=seeded(1))
    return (
        model,
        (X, Y),
        {
            "optimizers": [torch.optim.SGD(model.parameters(), 0.1)],
            "loss_options": lambda done: {"relax": 0.5 * (1 - done)},
        },
    )


def labelling():
    energy, domain = sl.PairwiseEnergy(4, torch.arange(16).view(4, 4) // 2), sl.Simplex(2)
    model = sl.RandomizedSPEN(energy, sl.UniformStarts(3, 4), sl.MirrorDescent(2), domain=domain)
    return model, (X[:, :4], domain.round(X[:, 1:])), {}


SETUPS = {
    "labels, with ranking": labelling,
    "built-in, winners only": lambda: end_to_end(hyper(), k=6),
    "own, with noise": lambda: end_to_end(Own(), sl.Langevin),
    "likelihood, own": lambda: likelihood(Own()),
    "annealed, with a given optimizer": own_optimizer,
}


@needs_compiler
@pytest.mark.parametrize("setup", SETUPS)
def test_compiled_training_gives_the_eager_results_and_compiles_once(setup, device):
    def run(compile, seed):
        model, data, options = SETUPS[setup]()
        options |= {"steps": 12, "batch_size": 8, "generator": seeded(seed), "progress": False}
        data = [part.to(device) for part in data]
        history = sl.train(model.to(device), data, compile=compile, **options)
        return torch.tensor(history.loss), model.state_dict()

    counts = [len(compiling._GRAPHS)]
    for seed in range(2):
        torch.testing.assert_close(run(True, seed), run(False, seed), atol=1e-4, rtol=1e-3)
        counts.append(len(compiling._GRAPHS))
    assert counts[0] < counts[1] == counts[2]


@needs_compiler
@pytest.mark.parametrize("source", ["global", "own"])
def test_compiling_on_a_gpu_draws_what_eager_training_draws(source, gpu):
    def run(compile):
        torch.manual_seed(0)
        encoder = nn.Dropout(0.5)
        model = sl.RandomizedSPEN(hyper(), sl.UniformStarts(4, 2), sl.Langevin(2), encoder=encoder)
        generator = torch.Generator(gpu).manual_seed(0) if source == "own" else None
        options = {"steps": 12, "batch_size": 8, "generator": generator, "progress": False}
        history = sl.train(model.to(gpu), (X.to(gpu), Y.to(gpu)), compile=compile, **options)
        return torch.tensor(history.loss), torch.rand(3, device=gpu)

    torch.testing.assert_close(run(True), run(False), atol=1e-4, rtol=1e-3)


@needs_compiler
def test_a_compiled_search_gives_the_eager_answers(device):
    model, (x, _), _ = labelling()
    model.energy.weight.data.normal_(generator=seeded(0))

    def search(compile):
        options = {"starts": 4, "steps": 30, "generator": seeded(0), "progress": False}
        return model.to(device).search(x.to(device), 3, compile=compile, **options)

    torch.testing.assert_close(search(True), search(False))


class Scorer(nn.Module):
    """Three positions with two classes, of which the very first is masked in some rows."""

    def __init__(self, criterion):
        super().__init__()
        self.weight, self.criterion = nn.Parameter(torch.zeros(5, 6)), criterion

    def loss(self, x, y, generator):
        masked = (x[:, :1] > 0) & (torch.arange(6, device=x.device) == 0)
        scores = (x @ self.weight).masked_fill(masked, -1e9).view(-1, 3, 2)
        return self.criterion(scores, y, generator=generator)


def all_three(scores, costs, generator):
    pairs, mask = scores.new_zeros(2, 2), costs[:, :1, 0] >= torch.arange(3).to(costs) / 2 - 0.4
    chain = sl.Chain.pack(scores, pairs), sl.Chain.pack(costs, pairs), sl.Chain(mask=mask)
    parts = [(scores, costs, sl.Binary()), (scores.mT, costs.mT, sl.TopK(2), 1.0, -3.0), chain]
    return sum(sl.direct_loss(*part, generator=generator) for part in parts)


@needs_compiler
def test_direct_loss_compiles_for_the_structures_that_pytorch_solves(device):
    def run(compile):
        module = sl.DirectLoss(sl.Categorical())
        model = Scorer(
            lambda *pair, generator: (
                all_three(*pair, generator) + module(*pair, generator=generator)
            )
        )
        options = {"steps": 8, "batch_size": 8, "generator": seeded(0), "progress": False}
        history = sl.train(
            model.to(device), (X.to(device), Y.to(device)), compile=compile, **options
        )
        return torch.tensor(history.loss), model.weight

    torch.testing.assert_close(run(True), run(False), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        (lambda s, c, generator: sl.direct_loss(s.mT, c.mT, sl.Matching()), "outside PyTorch"),
        (lambda s, c, generator: sl.direct_loss(s, sl.F1Loss(c > 0.5), sl.Binary()), "F1Loss"),
        (lambda s, c, generator: (s * torch.from_numpy(2 * c.numpy())).sum(), "Tensor.numpy"),
        (lambda s, c, generator: s.sum() * c.tolist()[0][0][0], "Tensor.tolist"),
        (sl.DirectLoss(sl.Binary(), epsilon=-9.0), "cannot grow epsilon"),
    ],
)
def test_a_direct_loss_that_cannot_be_compiled_names_the_cause(criterion, message):
    with pytest.raises(ValueError, match=message):
        sl.train(Scorer(criterion), (X, Y), compile=True, progress=False)


@needs_compiler
def test_changed_work_never_meets_an_old_graph():
    def run(factor, tensor, array):
        def function(x):
            return [factor * x + tensor + torch.from_numpy(array)]

        return compiling.Compiler()("sum", function, torch.ones(2))[0].tolist()

    one = np.ones(2, np.float32)
    assert run(2, torch.ones(2), one) == [4, 4]
    assert run(2, torch.zeros(2), one) == [3, 3]
    assert run(2, torch.zeros(2), 5 * one) == [7, 7]
    assert run(3, torch.ones(2), one) == [5, 5]


def test_what_cannot_be_compiled_is_refused_and_loses_nothing():
    def branching(x, y):
        return y.square().sum(-1) * (2 if y.mean() > 0 else 1)

    class Reassigning(Own):
        def forward(self, x, y):
            self.last = y.detach().mean()
            return super().forward(x, y)

    reassigning = Reassigning()
    reassigning.register_buffer("last", torch.zeros(()))
    for energy, message in [(branching, "reads no tensor's value"), (reassigning, "'energy.last'")]:
        model, data, _ = end_to_end(energy)
        with pytest.raises(ValueError, match=message):
            sl.train(model, data, compile=True, progress=False)
        assert model(X).isfinite().all()


@needs_compiler
def test_a_subclass_of_the_likelihood_keeps_its_own_loss():
    class Shifted(sl.StochasticMLE):
        def loss(self, x, y, rows, *, generator=None, weight):
            return super().loss(x, y, rows, generator=generator) + weight * self.energy.weight.sum()

    def run(compile):
        learner = Shifted(Own(), Y.clamp(0, 1), domain=sl.Box(-1, 2), draws=2, warmup=2, steps=2)
        options = {"steps": 5, "batch_size": 8, "generator": seeded(0), "progress": False}
        options["loss_options"] = lambda done: {"weight": 100}
        return sl.train(learner, (X, Y, torch.arange(40)), compile=compile, **options).loss

    assert run(True) == pytest.approx(run(False), rel=1e-3)


def counted(model):
    model.count += 1
    return model.count


GENERATOR, COUNTER = np.random.default_rng(0), itertools.count(1)
CHANGING = {
    "counter": (counted, "Heads.count"),
    "late switch": (lambda model: 1 + (counted(model) > 50), "Heads.count"),
    "in a namespace": (lambda model: 1 + (counted(model.seen) > 50), "seen.count"),
    "counter elsewhere": (lambda model: next(COUNTER), "as a counter does"),
    "numpy": (lambda model: np.random.rand(), "NumPy"),
    "array": (lambda model: torch.from_numpy(GENERATOR.random(1)).sum(), "NumPy"),
    "rare draw": (lambda model: 1 + (GENERATOR.random() < 1e-6), "NumPy"),
    "python": (lambda model: random.choice([1] * 99 + [2]), "random module"),
}


@pytest.mark.parametrize("kind", CHANGING)
def test_a_python_value_that_changes_is_never_frozen_into_a_graph(kind):
    factor, message = CHANGING[kind]

    class Heads(sl.KHeads):
        count = 0

        def loss(self, x, y, generator):
            return factor(self) * super().loss(x, y)

    model = Heads(5, 2, 2, [])
    model.seen = types.SimpleNamespace(count=0)
    with pytest.raises(ValueError, match=message):
        sl.train(model, (X, Y), steps=9, compile=True, progress=False)


def test_only_compiling_needs_a_compiler(tmp_path):
    script = """
import torch, spenlib as sl
model, data = sl.KHeads(1, 1, 2), (torch.rand(9, 1), torch.rand(9, 1))
sl.train(model, data, steps=3)
print("trained")
sl.train(model, data, steps=3, compile=True)
"""
    environment = os.environ | {"CXX": "missing", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert "trained" in result.stdout
    assert "compile=True needs a C++ compiler" in result.stderr


PREDICTORS = {
    "hyper": lambda: sl.RandomizedSPEN(hyper(), sl.LearnedStarts(3, 2), domain=sl.Box(-1, 2)),
    "gmm": lambda: sl.RandomizedSPEN(sl.GMMEnergy(5, 2), sl.StratifiedStarts(3, 2), sl.Leapfrog(2)),
    "own": lambda: sl.RandomizedSPEN(Own(), sl.UniformStarts(3, 2, region=sl.Gaussian(0, 2))),
    "heads": lambda: sl.KHeads(5, 2, 3),
}


@pytest.mark.parametrize("name", [*PREDICTORS, "line search"])
def test_a_trained_predictor_exports_and_compiles_as_one_graph(name):
    model = PREDICTORS.get(name, PREDICTORS["hyper"])()
    sl.train(model, (X, Y), steps=2, progress=False)
    if name == "line search":
        model = sl.RandomizedSPEN(model.energy, sl.UniformStarts(3, 2), sl.LineSearch(3)).eval()
    rows = {"x": {0: torch.export.Dim("rows")}}
    exported = torch.export.export(model, (X[:7],), dynamic_shapes=rows).module()
    torch.compiler.reset()
    results = []
    for form in (model, exported, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            results.append(form(X))
    torch.testing.assert_close(results[1:], results[:1] * 2)


@pytest.mark.parametrize("shape", [(5, 3, 1, 2), (5, 1, 1, 1), (5, 3, 1, 9)])
def test_rewritten_operations_keep_their_values_and_can_be_viewed(shape, g):
    def work(first, second):
        table = torch.sub(*torch.broadcast_tensors(first, second), alpha=2)
        return [table.view(-1), first - second, first.mT.contiguous().view(-1), 1 - first]

    inputs = [torch.randn(size, generator=g) for size in [(5, 1, 4, shape[3]), shape]]
    graph = make_fx(work, compiling.DECOMPOSITIONS)(*inputs)
    others = [one + 1 for one in inputs]
    torch.testing.assert_close(graph(*others), work(*others))


def test_the_route_for_large_products_is_a_linear_layer(g):
    parts = [torch.randn(s, generator=g).requires_grad_() for s in [(1568, 64), (64, 48), (48,)]]
    found, expected = large_product(*parts), parts[0] @ parts[1] + parts[2]
    assert "mm" not in found.grad_fn.name().lower()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    slopes = (torch.autograd.grad(value.square().mean(), parts) for value in (found, expected))
    torch.testing.assert_close(*slopes)


@needs_compiler
@pytest.mark.parametrize(
    ("energy", "warmup"), [(hyper, 3), (Own, None)], ids=["built-in, fixed", "own, adapted"]
)
def test_compiled_sampling_gives_the_eager_draws_and_compiles_once(energy, warmup, device):
    def run(compile, seed):
        model = energy().to(device, torch.float64)
        x, start = X[:2].to(device).double(), Y[:8].view(2, 12, 2).to(device).double()
        options = {"domain": sl.Box(-1, 2), "steps": 2} if warmup else {}
        return sl.sample_hmc(
            model, x, start, 7, warmup, compile=compile, generator=seeded(seed), **options
        )[0]

    counts = [len(compiling._GRAPHS)]
    for seed in range(2):
        found, expected = run(True, seed), run(False, seed)
        # Hundreds of adapting moves magnify rounding, so those draws agree in distribution only.
        if warmup:
            torch.testing.assert_close(found, expected)
        torch.testing.assert_close(found.mean((0, 2)), expected.mean((0, 2)), atol=0.4, rtol=0)
        torch.testing.assert_close(found.std((0, 2)), expected.std((0, 2)), atol=0.3, rtol=0)
        counts.append(len(compiling._GRAPHS))
    assert counts[0] < counts[1] == counts[2]


@needs_compiler
def test_gradient_hooks_and_costs_that_change_are_followed(monkeypatch):
    def run(hook=None, **options):
        model = sl.KHeads(5, 2, 2, [], generator=seeded(0))
        before = model.network[0].weight.clone()
        if hook:
            model.network[0].weight.register_hook(hook)
        sl.train(model, (X, Y), steps=9, compile=True, progress=False, **options)
        return not torch.equal(model.network[0].weight, before)

    monkeypatch.setattr(compiling, "_MOST_GRAPHS", 1)
    assert run(loss_options=lambda done: {"cost": lambda p, t: sl.squared_distance(p, t)})
    assert not run(lambda gradient: 0 * gradient)
    with pytest.raises(ValueError, match="keep changing"):
        run(loss_options=lambda done: {"cost": lambda p, t: (p - t - done).abs().sum(-1)})
