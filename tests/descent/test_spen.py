import contextlib
import copy

import pytest
import torch

import spenlib as sl
from spenlib.randomness import seeded

OPTIMIZERS = {
    "descent": lambda: sl.GradientDescent(3),
    "momentum": lambda: sl.GradientDescent(3, momentum=0.5),
    "langevin": lambda: sl.Langevin(3),
    "leapfrog": lambda: sl.Leapfrog(2),
}


class Bowl(torch.nn.Module):
    def __init__(self, g):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 2, generator=g))

    def forward(self, x, y):
        return (y - (x @ self.weight)[:, None]).square().sum(-1) + y.sin().sum(-1)


ENERGIES = {
    "hyper": lambda g: sl.HyperEnergy(3, 2, 5, generator=g),
    "mlp": lambda g: sl.MLPEnergy(3, 2, 5, generator=g),
    "gmm": lambda g: sl.GMMEnergy(3, 2, generator=g),
    "own": Bowl,
}


def bowl(x, y):
    return (y - x[:, None]).square().sum(-1) / 2


def problem(energy, optimizer, g, targets=1, **options):
    model = sl.RandomizedSPEN(
        ENERGIES[energy](g), sl.UniformStarts(6, 2, region=sl.Box()), optimizer, **options
    )
    return model, torch.randn(4, 3, generator=g), torch.rand(4, targets, 2, generator=g)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("energy", ENERGIES)
@pytest.mark.parametrize(("targets", "domain"), [(1, None), (2, None), (7, None), (1, sl.Box())])
def test_gradients_match_finite_differences(energy, optimizer, targets, domain, device, g):
    parts = problem(energy, OPTIMIZERS[optimizer](), g, targets, domain=domain)
    model, x, y = (part.to(device, torch.float64) for part in parts)
    model.starts = sl.LearnedStarts(6, 2, generator=g).to(x)
    leaves = [*model.parameters(), x.requires_grad_()]
    slopes = torch.autograd.grad(model.loss(x, y, generator=seeded(1)), leaves)
    for leaf, slope in zip(leaves, slopes, strict=True):
        step, values = 1e-6 * torch.randn(leaf.shape, generator=g).to(x), []
        with torch.no_grad():
            for move in (step, -2 * step, step):
                leaf += move
                values.append(model.loss(x, y, generator=seeded(1)).item())
        assert (slope * step).sum().item() == pytest.approx(
            (values[0] - values[1]) / 2, 1e-4, 1e-14
        )


@pytest.mark.parametrize("energy", ENERGIES)
def test_the_winner_alone_gives_the_whole_gradient(energy, g):
    model, x, y = (part.double() for part in problem(energy, sl.GradientDescent(), g))
    losses = model.loss(x, y, generator=seeded(1)), sl.oracle_cost(model(x, generator=seeded(1)), y)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(v, [*model.parameters()]) for v in losses))


def test_descent_on_a_bowl_has_a_closed_form(device, g):
    x = torch.randn(4, 2, generator=g).to(device)
    model = sl.RandomizedSPEN(bowl, sl.UniformStarts(3, 2), sl.GradientDescent(5, step_size=0.2))
    offsets = model(x, generator=g, trajectory=True) - x[:, None]
    torch.testing.assert_close(offsets, torch.stack([0.8**t * offsets[0] for t in range(6)]))


def test_momentum_matches_torch_sgd(g):
    x, optimizer = (
        torch.randn(4, 2, generator=g),
        sl.GradientDescent(4, step_size=0.2, momentum=0.7),
    )
    path = sl.RandomizedSPEN(bowl, sl.UniformStarts(3, 2), optimizer)(x, trajectory=True)
    y = path[0].detach().clone().requires_grad_()
    sgd = torch.optim.SGD([y], 0.2, momentum=0.7)
    for point in path[1:]:
        sgd.zero_grad()
        bowl(x, y).sum().backward()
        sgd.step()
        torch.testing.assert_close(point, y)


@pytest.mark.parametrize(
    ("optimizer", "variance"),
    [
        (sl.Langevin(100, step_size=0.1, temperature=2), 2 / (1 - 0.1 / 2)),
        (sl.Leapfrog(20, leapfrog_steps=3, step_size=0.5, temperature=2), 2 / (1 - 0.5**2 / 4)),
    ],
)
def test_unrolled_samplers_reach_their_stationary_variance(optimizer, variance, g):
    model = sl.RandomizedSPEN(bowl, sl.UniformStarts(20_000, 1), optimizer).eval()
    assert model(torch.zeros(1, 1), generator=g).var().item() == pytest.approx(variance, rel=0.04)


def test_line_search_never_climbs_and_converges_at_every_scale(g):
    def energy(x, y):
        return x * (y - y.log()).sum(-1)

    x = torch.tensor([[0.01], [1.0], [1e4]]).double()
    model = sl.RandomizedSPEN(energy, sl.UniformStarts(9, 2), sl.LineSearch(90))
    path = model(x, generator=g, trajectory=True)
    assert (energy(x, path).diff(dim=0) <= 0).all()
    torch.testing.assert_close(path[-1], torch.ones_like(path[-1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS.values(), sl.LineSearch])
@pytest.mark.parametrize("energy", ["hyper", "own"])
def test_prediction_is_the_same_in_every_grad_mode(energy, optimizer, g):
    model, x, _ = problem(energy, optimizer(), g)
    expected = model(x, generator=seeded(1))
    for mode, training in [
        (torch.no_grad, 1),
        (torch.inference_mode, 1),
        (contextlib.nullcontext, 0),
    ]:
        with mode():
            found = model.train(bool(training))(x.clone(), generator=seeded(1))
        torch.testing.assert_close(found, expected)
        assert not found.requires_grad
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("options", [{}, {"diversity": 1.0}, {"temperature": 0.1}])
@pytest.mark.parametrize("closed", [True, False])
def test_a_start_at_the_minimum_has_finite_gradients(closed, options):
    x, energy, starts = (
        torch.zeros(2, 2),
        sl.GMMEnergy(2, 2, 1),
        sl.LearnedStarts(3, 2, region=sl.Box()),
    )
    starts.points.data.zero_()
    energy.means.bias.data.zero_()
    model = sl.RandomizedSPEN(energy if closed else bowl, starts)
    loss = model.loss(x, x, **options)
    loss.backward()
    assert loss == options.get("diversity", 0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_an_energy_with_no_second_derivative_says_so_but_still_predicts():
    def energy(x, y):
        return Antiderivative.apply(y).sum(-1)

    class Antiderivative(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            ctx.save_for_backward(y)
            return y.square()

        @staticmethod
        def backward(ctx, weight):
            return weight * Slope.apply(*ctx.saved_tensors)

    class Slope(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return 2 * y

    model, x = sl.RandomizedSPEN(energy, sl.UniformStarts(3, 2)), torch.zeros(4, 2)
    with pytest.raises(ValueError, match="second derivative"):
        model.loss(x, x)
    assert model(x).isfinite().all()
    with pytest.warns(UserWarning, match="no second derivative"):
        sl.RandomizedSPEN(lambda x, y: y.abs().sum(-1), model.starts).loss(x, x)


@pytest.mark.parametrize("own", [True, False])
def test_a_relu_energy_says_what_is_wrong(own, g):
    relu = sl.HyperEnergy(2, 2, activation="relu", generator=g)
    model = sl.RandomizedSPEN((lambda x, y: relu(x, y)) if own else relu, sl.UniformStarts(3, 2))
    with pytest.warns(UserWarning, match="piecewise linear"):
        model.loss(torch.zeros(4, 2), torch.zeros(4, 2), generator=g)


@pytest.mark.parametrize(
    ("energy", "message"),
    [
        (lambda x, y: y.sum(), "must return shape"),
        (lambda x, y: y.sum(-1, keepdim=True), "must return shape"),
        (lambda x, y: y.sum((1, 2)), "must return shape"),
        (lambda x, y: y.detach().sum(-1), "no gradient in y"),
    ],
)
def test_a_faulty_energy_is_refused(energy, message):
    with pytest.raises(ValueError, match=message):
        sl.RandomizedSPEN(energy, sl.UniformStarts(3, 2))(torch.zeros(4, 2))


@pytest.mark.parametrize("domain", [sl.Box(), sl.Simplex(3)])
def test_a_relaxed_spen_learns_both_labellings(domain, g):
    answers = torch.tensor([[1.0, 0, 0, 0, 1, 0], [0, 0, 1, 1, 0, 0]])
    starts, descent = sl.LearnedStarts(2, 6, generator=g), sl.GradientDescent(3, step_size=3)
    model = sl.RandomizedSPEN(sl.MLPEnergy(0, 6, generator=g), starts, descent, domain=domain)
    data = torch.zeros(1, 1), answers[None]
    sl.train(model, data, steps=150, learning_rate=0.03, generator=g, progress=False)
    relaxed = model(data[0])
    assert ((relaxed >= 0) & (relaxed <= 1)).all()
    assert sl.oracle_cost(domain.round(relaxed), data[1]) == 0


@pytest.mark.parametrize("energy", ENERGIES)
def test_dtypes_strided_inputs_and_a_batch_of_one(energy, dtype, device, g):
    model, x, y = problem(energy, sl.GradientDescent(2), g)
    model.starts = sl.LearnedStarts(6, 2, region=sl.Box(), generator=g)
    model.loss(x, y)
    expected = model(x)
    model, x, y = (part.to(device, dtype) for part in (model, x.T.contiguous().T, y))
    for rows in (slice(1), slice(0, 4, 2)):
        found, loss = model(x[rows]), model.loss(x[rows], y[rows])
        loss.backward()
        assert (found.dtype, found.device.type) == (dtype, device)
        assert loss.dtype == torch.promote_types(dtype, torch.float32)
        torch.testing.assert_close(found.float().cpu(), expected[rows], atol=0.05, rtol=0)


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS.values(), sl.LineSearch])
@pytest.mark.parametrize("energy", ENERGIES)
@pytest.mark.parametrize("domain", [None, sl.Box()])
def test_no_host_synchronisation_or_stray_tensor(energy, optimizer, domain, g):
    parts = problem(energy, optimizer(), g, domain=copy.deepcopy(domain))
    model, x, y = (part.to("meta") for part in parts)
    model.starts = sl.StratifiedStarts(6, 2)
    assert model.eval()(x, generator=g).is_meta
    if optimizer is not sl.LineSearch:
        model.loss(x, y).backward()
        assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("domain", [sl.Box(), sl.Simplex(2)])
def test_a_learned_start_outside_the_domain_can_come_back(domain):
    model = sl.RandomizedSPEN(bowl, sl.LearnedStarts(1, 2), domain=domain)
    model.starts.points.data.copy_(torch.tensor([-0.2, 1.2]))
    model.loss(torch.zeros(1, 2), torch.tensor([[True, False]])).backward()
    assert model.starts.points.grad[0, 0] < -0.1


@pytest.mark.parametrize("energy", ENERGIES)
def test_second_derivatives_of_the_loss_match_finite_differences(energy, g):
    model, x, y = (part.double() for part in problem(energy, sl.GradientDescent(3), g))
    x.requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda x: model.loss(x, y, generator=seeded(1)), x, atol=1e-9
    )
