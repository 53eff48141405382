import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

import spenlib as sl
from spenlib.randomness import seeded

X, Y = sl.datasets.ConditionalMixture().sample(500, generator=seeded(0))
UNITS = [(1e-3, 0.0), (1e3, -5e3), (1.0, 1000.0)]


def spen(region, where="both", energy=sl.HyperEnergy, optimizer=sl.GradientDescent, learned=False):
    def own(part):
        return region if where in (part, "both") else None

    kind = functools.partial(sl.LearnedStarts, generator=seeded(2)) if learned else sl.UniformStarts
    return sl.RandomizedSPEN(
        energy(5, 2, region=own("energy"), generator=seeded(1)),
        kind(8, 2, region=own("starts")),
        optimizer(3),
        domain=region if where == "domain" else None,
    )


def trained_cost(model, scale, offset, steps=40, dtype=torch.float32):
    x, y = X.to(dtype), Y.to(dtype) * scale + offset
    sl.train(model, (x, y), steps=steps, batch_size=32, generator=seeded(3), progress=False)
    return sl.oracle_cost(model(x, generator=seeded(4)), y).item() / scale**2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"where": "starts", "learned": True},
        {"where": "energy", "energy": sl.MLPEnergy, "optimizer": sl.Langevin},
        {"where": "domain", "learned": True},
        {"optimizer": sl.Leapfrog},
        {"energy": functools.partial(sl.GMMEnergy, sigma=0.4)},
    ],
    ids=["both", "starts", "energy", "domain", "leapfrog", "gmm"],
)
def test_training_does_not_depend_on_the_units(options):
    expected = trained_cost(spen(sl.Box(), **options), 1, 0)
    assert expected < 0.03
    for scale, offset in UNITS:
        model = spen(sl.Box(offset, offset + scale), **options)
        assert trained_cost(model, scale, offset) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    "build",
    [
        lambda: spen(None, learned=True),
        lambda: sl.KHeads(5, 2, 8, generator=seeded(1)),
    ],
)
def test_with_no_region_training_finds_the_targets_and_saves_where_they_are(build):
    expected = trained_cost(build(), 1, 0, 200)
    for scale, offset in UNITS:
        model, restored = build(), build().eval()
        assert trained_cost(model, scale, offset, 200) < 1.1 * expected
        restored.load_state_dict(model.state_dict())
        torch.testing.assert_close(restored(X), model(X), atol=1e-3 * scale, rtol=0)


def test_with_a_region_a_domain_far_wider_than_the_targets_does_no_harm():
    expected, wide = trained_cost(spen(sl.Box(), "domain"), 1, 0, 200), spen(sl.Box())
    wide.domain = sl.Box(-10, 1000)
    assert trained_cost(wide, 1, 0, 200) < 1.1 * expected


@given(st.lists(st.floats(-4, 4), min_size=2, max_size=2), st.floats(-1e6, 1e6))
def test_predictions_move_with_each_axis(exponents, offset):
    scale = 10 ** torch.tensor(exponents).double()
    plain, moved = (
        (spen(region).double()(X[:3].double(), generator=seeded(0)))
        for region in (sl.Box(), sl.Box(offset, offset + scale))
    )
    torch.testing.assert_close((moved - offset) / scale, plain, atol=1e-4, rtol=0)


def test_the_gmm_energy_is_a_density_in_the_users_units():
    energy = sl.GMMEnergy(5, 2, 1, region=sl.Box([0, 10], [2, 40]))
    energy.means.weight.data.zero_()
    law = distributions.Normal(torch.tensor([1.0, 25]), torch.tensor([0.4, 6]))
    torch.testing.assert_close(energy(X, Y + 3), -law.log_prob(Y + 3).sum(-1))


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("training", [True, False])
def test_a_default_step_on_an_own_energy_moves_a_fiftieth_of_the_region(size, scale, training):
    def slope(x, y):
        return size * (y[..., 0] - 0.5 * y[..., 1])

    model = sl.RandomizedSPEN(slope, sl.UniformStarts(5, 2, region=sl.Box(0, scale)))
    moves = model.train(training)(X[:9], trajectory=True).diff(dim=0) / scale
    torch.testing.assert_close(moves, torch.tensor([-0.02, 0.01]).expand_as(moves))


def test_an_untrained_step_suits_each_input_and_a_trained_one_is_kept():
    class Bowl(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.depth = torch.nn.Parameter(torch.ones(()))

        def forward(self, x, y):
            return self.depth * x[:, :1].exp() * (y - 50).square().sum(-1)

    model, start = sl.RandomizedSPEN(Bowl(), sl.UniformStarts(8, 2)).eval(), 100 * Y[:, :3]
    torch.testing.assert_close(model(X, start=start)[:2], model(X[:2], start=start[:2]))
    trained_cost(model, 100, 0, 5)
    model.energy.depth.data.mul_(3)
    rebuilt = sl.RandomizedSPEN(model.energy, sl.UniformStarts(64, 2), model.optimizer)
    loaded = sl.RandomizedSPEN(Bowl(), sl.UniformStarts(8, 2))
    loaded.load_state_dict(model.state_dict())
    for other in (rebuilt, loaded):
        torch.testing.assert_close(other(X, start=start), model(X, start=start))


def test_a_step_size_for_an_own_energy_keeps_its_meaning():
    starts, descent = (
        sl.UniformStarts(3, 2, region=sl.Box(0, 50)),
        sl.GradientDescent(1, step_size=0.2),
    )
    path = sl.RandomizedSPEN(lambda x, y: y.square().sum(-1) / 2, starts, descent)(
        X, trajectory=True
    )
    torch.testing.assert_close(path[1], 0.8 * path[0])


@pytest.mark.parametrize("own", [True, False])
def test_starts_follow_the_domain(own):
    energy = (lambda x, y: y.sum(-1)) if own else sl.HyperEnergy(5, 2)
    model = sl.RandomizedSPEN(energy, sl.UniformStarts(8, 2), domain=sl.Box(-10, 30))
    starts = model(X, trajectory=True)[0]
    assert (starts.min().item(), starts.max().item()) == pytest.approx((-10, 30), abs=1)


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, y):
        return self.inner(x, y)


def hyper(**options):
    return sl.HyperEnergy(5, 2, generator=seeded(1), **options)


def around(energy, region=None, **options):
    starts = sl.StratifiedStarts(8, 2, region=region)
    return sl.RandomizedSPEN(energy, starts, sl.GradientDescent(3), **options)


def heads(**options):
    return sl.KHeads(5, 2, 8, generator=seeded(1), **options)


MODELS = {
    "spen": lambda: around(hyper()),
    "learned starts": lambda: spen(None, learned=True),
    "sum": lambda: around(0.5 * hyper() + 0.1 * sl.MLPEnergy(5, 2, generator=seeded(2))),
    "wrapped": lambda: around(Wrapper(hyper())),
    "heads": heads,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_fitted_region_makes_training_the_same_in_any_units(name):
    expected = trained_cost(MODELS[name]().double(), 1, 0, 20, torch.float64)
    for scale, offset in [(1, 0.25), (100, 0), (1.5, -0.1), *UNITS]:
        found = trained_cost(MODELS[name]().double(), scale, offset, 20, torch.float64)
        assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("weight", [1.0, 1e-3, 50.0])
def test_a_weighted_energy_trains_like_the_bare_one(weight):
    expected = trained_cost(around(hyper()), 100, 0)
    assert trained_cost(around(weight * hyper()), 100, 0) == pytest.approx(expected, rel=1e-3)


def own_loop(model, y, steps=3):
    adam = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        adam.zero_grad()
        sl.oracle_cost(model(X, generator=seeded(0)), y).backward()
        adam.step()
    return model.eval()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("how", ["train", "frozen", "own loop", "loaded"])
def test_a_trained_model_is_never_moved(name, how):
    model = MODELS[name]()
    if how == "frozen":
        for key, weight in model.named_parameters():
            weight.requires_grad_(
                not any(last in key for last in ("output", "network.4", "points"))
            )
    if how == "own loop":
        own_loop(model, Y)
    else:
        trained_cost(model, 1, 0, 3)
    before = model(X, generator=seeded(0))
    if how == "loaded":
        state, model = model.state_dict(), MODELS[name]()
        model.load_state_dict(state)
    sl.train(model, (X, 0.5 + Y / 20), steps=1, learning_rate=1e-9, progress=False)
    torch.testing.assert_close(model(X, generator=seeded(0)), before)


@pytest.mark.parametrize("kind", [sl.HyperEnergy, sl.MLPEnergy, sl.GMMEnergy])
def test_an_energy_that_was_trained_alone_keeps_its_region(kind):
    energy = kind(5, 2)
    energy(X, Y).mean().backward()
    before, model = energy(X, Y), around(energy, sl.Box(0, 9))
    sl.train(model, (X, Y), steps=1, learning_rate=1e-9, progress=False)
    torch.testing.assert_close(energy(X, Y), before)


@pytest.mark.parametrize("wrap", [lambda energy: energy, lambda energy: 1.0 * energy, Wrapper])
@pytest.mark.parametrize("where", ["region", "domain"])
def test_no_part_changes_until_it_is_trained(wrap, where):
    energy, starts = hyper(), sl.LearnedStarts(3, 2, generator=seeded(0))
    before = copy.deepcopy([energy.state_dict(), starts.state_dict(), energy(X, Y).detach()])
    model = around(wrap(energy), **{where: sl.Box(0, 50)})
    others = [sl.RandomizedSPEN(hyper(region=sl.Gaussian(9, 2)), starts)]
    sl.StochasticMLE(energy, 50 * Y, domain=sl.Box(-50, 99))
    for one in (model, *others):
        one(X)
        with torch.no_grad():
            one.loss(X, Y)
    torch.testing.assert_close([energy.state_dict(), starts.state_dict(), energy(X, Y)], before)
    given = around(wrap(hyper(region=sl.Box(0, 50))), **{where: sl.Box(0, 50)})
    for run in (torch.nn.Module.eval, lambda one: own_loop(one.train(), 50 * Y)):
        found, expected = (run(one)(X[:9], generator=seeded(0)) for one in (model, given))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(wrap(energy)(X, 50 * Y), given.energy(X, 50 * Y))


@pytest.mark.parametrize("name", MODELS)
def test_looking_at_an_untrained_model_changes_nothing(name):
    model = MODELS[name]()
    model(X[:3])
    assert trained_cost(model, 100, 0, 3) == trained_cost(MODELS[name](), 100, 0, 3)


@pytest.mark.parametrize("name", MODELS)
def test_the_first_loss_in_a_loop_of_ones_own_fits_the_region(name):
    model, y = MODELS[name](), 1000 * Y + 77
    model.loss(X, y)
    std, mean = torch.std_mean(y.double(), (0, 1), correction=0)
    expected = torch.stack([mean - 2 * std, mean + 2 * std])
    torch.testing.assert_close(model.region.corners(), expected, atol=10, rtol=0)


def test_heads_begin_at_their_centres_in_the_targets_units():
    centres = 500 + Y[:8, 0]
    model = heads(centres=centres)
    model.network[-1].weight.data.zero_()
    model.loss(X, 1000 * Y)
    torch.testing.assert_close(model(X[:1])[0], centres)
    assert model.region.read()[1].min() > 300


@pytest.mark.parametrize(
    "build",
    [
        lambda: around(hyper(), sl.Box()),
        lambda: heads(region=sl.Gaussian()),
        lambda: sl.StochasticMLE(hyper(region=sl.Box()), Y, warmup=0, draws=1),
    ],
)
def test_a_given_region_far_from_the_targets_is_kept_with_a_warning(build):
    model = build()
    rows = [torch.arange(len(X))] * isinstance(model, sl.StochasticMLE)
    with pytest.warns(UserWarning, match="far from the model's region.* `region`"):
        model.loss(X, Y + torch.tensor([0, 1000]), *rows)


class Rescaling(sl.KHeads):
    def loss(self, x, y, generator):
        return super().loss(x, y / 1000)


@pytest.mark.parametrize(
    ("build", "y", "options", "message"),
    [
        (lambda: around(hyper(), domain=sl.Box(0, 1000)), Y, {}, "a tiny part"),
        (lambda: own_loop(heads(), Y, 1), Y / 1000, {}, "a tiny part"),
        (lambda: Rescaling(5, 2, 3), 1000 * Y, {}, "a tiny part"),
        (heads, 100 * Y, {"cost": lambda p, t: (100 * p - t).square().sum(-1)}, "not zero at"),
        (MODELS["spen"], Y + 9, {"cost": lambda p, t: (p + 9 - t).abs().sum(-1)}, "not zero at"),
    ],
)
def test_a_region_that_does_not_suit_the_loss_is_named(build, y, options, message):
    with pytest.warns(UserWarning, match=f"{message}.*`region`"):
        sl.train(build(), (X, y), steps=1, loss_options=lambda _: options, progress=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", MODELS)
def test_a_few_far_targets_do_not_stretch_the_region(name):
    model, y = MODELS[name](), Y.clone()
    y[:2] = -9999
    model.loss(X, y, cost=lambda p, t: (p - t).abs().sum(-1))
    assert model.region.corners().abs().max() < 1


@pytest.mark.parametrize("name", MODELS)
def test_an_average_of_the_weights_that_was_made_before_training_gets_the_region(name):
    model = MODELS[name]()
    average = torch.optim.swa_utils.AveragedModel(model)
    model.loss(X, 100 * Y).backward()
    average.update_parameters(model)
    loaded = MODELS[name]()
    loaded.load_state_dict(copy.deepcopy(average).module.state_dict())
    *found, expected = (one.eval()(X, generator=seeded(0)) for one in (average, loaded, model))
    torch.testing.assert_close(found, [expected] * 2)


@pytest.mark.parametrize("name", ["spen", "heads"])
def test_training_begins_under_torch_compile_too(name):
    torch.compiler.reset()
    by_loss, by_forward = MODELS[name](), MODELS[name]()
    torch.compile(by_loss.loss, backend="eager")(X, 100 * Y)
    assert by_loss.region.corners().mean().item() == pytest.approx(50, abs=5)
    if torch.__version__ < "2.13":
        pytest.xfail("the older torch.compile drops the hook that notices a gradient")
    torch.compile(by_forward, backend="eager")(X).sum().backward()
    assert by_forward.region.fixed


@pytest.mark.parametrize("y", [Y[:3, 0], torch.ones(20, 2)])
def test_targets_that_show_no_scale_are_named(y):
    with pytest.warns(UserWarning, match="too few or too alike.*`region`"):
        assert heads().loss(X[: len(y)], y).isfinite()


def test_an_axis_that_never_varies_is_as_wide_as_the_widest():
    model, y = (
        heads(),
        torch.stack([7 * Y[:, 0, 0], torch.tensor([0.3, 0.3 + 3e-8]).repeat(250)], 1),
    )
    model.loss(X, y)
    assert model.region.read()[1].tolist() == pytest.approx([4 * y[:, 0].std().item()] * 2, 0.03)


def test_models_that_share_starts_are_fitted_apart():
    starts = sl.UniformStarts(8, 2)
    models = [sl.RandomizedSPEN(hyper(), starts) for _ in range(2)]
    costs = [trained_cost(model, scale, 0, 3) for model, scale in zip(models, (1, 99), strict=True)]
    assert costs[0] == pytest.approx(costs[1], rel=1e-3)
    assert models[1].starts(X).mean() > 30


def test_starts_stay_in_a_domain_that_is_narrower_than_the_energys_region():
    model = around(hyper(region=sl.Box(0, 9)), domain=sl.Box(0, 1))
    for _ in range(2):
        assert model(X, trajectory=True)[0].mean().item() == pytest.approx(0.5, abs=0.01)
        model.loss(X, Y)


def test_models_that_share_starts_keep_their_own_regions():
    starts = sl.UniformStarts(8, 2)
    near, far = (
        sl.RandomizedSPEN(sl.HyperEnergy(5, 2, region=region), starts)
        for region in (None, sl.Box(100, 101))
    )
    assert near(X).max() < 3 < 97 < far(X).min()
    assert copy.deepcopy(near)(X).max() < 3


@pytest.mark.parametrize("width", [1e-3, 1, 1e3])
def test_langevin_samples_an_own_energy_in_any_units(width):
    starts = sl.UniformStarts(2000, 1, region=sl.Gaussian(0, 5 * width))
    model = sl.RandomizedSPEN(
        lambda x, y: (y / width).square().sum(-1) / 2, starts, sl.Langevin(200, temperature=1)
    )
    assert model.eval()(X[:1], generator=seeded(0)).std().item() == pytest.approx(width, rel=0.1)


BUILDERS = [lambda: spen(None), lambda: sl.KHeads(5, 2, 8, generator=seeded(1))]


def cost_after(model, data, scale=1, **options):
    sl.train(model, data, steps=150, generator=seeded(3), progress=False, **options)
    return sl.oracle_cost(model(X, generator=seeded(4)) / scale, Y).item()


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("scale", [1e-12, 1e-3, 1e10])
def test_small_batches_and_a_reset_model_still_find_the_targets(build, scale):
    def batches(scale):
        return list(zip(X.split(8), (Y[:, 0] * scale).split(8), strict=True))

    model = build()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert cost_after(model, batches(scale), scale) < 1.3 * cost_after(build(), batches(1))


def test_the_energy_keeps_a_region_that_was_given_to_the_starts():
    costs = [trained_cost(spen(sl.Box(-50, 50), where), 1, 0, 5) for where in ("starts", "both")]
    assert costs[0] == costs[1]


def test_starts_follow_an_energy_that_is_loaded_later():
    source, model = spen(sl.Box(100, 300)).eval(), spen(None).eval()
    model.energy.load_state_dict(source.energy.state_dict())
    torch.testing.assert_close(model(X, generator=seeded(0)), source(X, generator=seeded(0)))
