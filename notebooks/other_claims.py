# %% [markdown]
# # What else matters: the paper's other claims
#
# *This chapter needs a clone, where `python3 run.py reproduce other_claims` runs it.*
#
# {cite:t}`belanger2017` make several claims in passing, with no table, and this chapter measures each. As before, a model is trained end to end (E2E) or by stochastic maximum
# likelihood estimation (SMLE), and its energy is a Gaussian mixture model (GMM) or a multi-layer perceptron (MLP). Models use the tuned settings of {doc}`table1` unless a row says otherwise.
# Recorded figures are for four seeds and 1,000 test inputs.

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
variants = ["SMLE, MLP", "E2E, concatenation"]  # or [all]
tuning_draws = 0  # 0 reuses the recorded tuning
compiled = False  # True compiles the tuning runs, and needs a C++ compiler

# %%
import torch

import spenlib as sl
from notebooks.support import landscapes

# %% Set-up tags=["hide-cell"]
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from notebooks.support import tuning
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.parameters import unknown
from notebooks.support.records import by_seed, interval, positive, summary
from spenlib.experiments import clusters
from spenlib.experiments.sweeps import grid
from spenlib.randomness import seeded

chapter = Chapter("other_claims", globals())


# %% The recipes, and what is measured tags=["hide-cell", "nbval-ignore-output"]
def tuned(name, cells, count):
    draws, keys = (
        tuning.draw([cell | {"compile": compiled} for cell in cells], count),
        list(cells[0]),
    )
    finalists = 3 if count else 0
    return tuning.tune(
        chapter,
        name,
        clusters.tuning_trial,
        draws,
        keys,
        tuning.KNOBS,
        finalists=finalists,
    )


main_cells = grid(method=["SMLE", "E2E"], energy=["GMM", "MLP"])
cells = grid(method="E2E", energy="concatenation", activation="softplus")
cells += grid(method="E2E", energy="MLP", activation="relu")
recipes = {}
for recipe in tuned("table1", main_cells, 0) + tuned(
    "other_claims", cells, tuning_draws
):
    relu = ", ReLU" if recipe.get("activation") == "relu" else ""
    recipes[f"{recipe['method']}, {recipe['energy']}{relu}"] = recipe
ablations = {
    "flat start": {"sharpness": 0.5},
    "low rate": {"learning_rate": 1e-3},
    "flat start, low rate": {"sharpness": 0.5, "learning_rate": 1e-3},
}
for name, change in ablations.items():
    recipes[f"SMLE, MLP, {name}"] = recipes["SMLE, MLP"] | change
for variant in set(variants) - {"all", *recipes}:
    raise unknown("variant", variant, recipes)


def many_starts(device):
    x = clusters.held_out("test", device)[0][:200]
    return x, sl.UniformStarts(500, 2)(x, generator=seeded(0))


def two_peaks(x, points):
    """Say whether each mode has over twice the midpoint's points within σ."""
    modes = clusters.MIXTURE.means(x)
    places = torch.cat([modes, modes.mean(1, keepdim=True)], 1)
    counts = (torch.cdist(places, points) < clusters.MIXTURE.sigma).sum(-1)
    return counts[:, :2].amin(1) > 2 * counts[:, 2]


def percent(holds):
    return 100 * holds.float().mean().item()


def measure(variant, device, **recipe):
    model, _ = clusters.fit(device=device, **recipe)
    x, y = (part[:1000] for part in clusters.held_out("test", device))
    few, starts = many_starts(device)
    single = landscapes.count_minima(model.energy, few) == 1
    with torch.no_grad():
        split = two_peaks(few, model(few, start=starts))
    row = {
        "cost": clusters.cost(model, x, y),
        "one minimum": percent(single),
        "two peaks": percent(split),
        "one minimum, two peaks": percent(single & split),
    }
    if recipe["method"] == "SMLE":
        start = model.starts(x, generator=seeded(0))
        draws, _ = sl.sample_hmc(
            model.energy,
            x,
            start,
            1,
            100,
            domain=sl.Box(),
            generator=seeded(0),
        )
        descents = [
            sl.RandomizedSPEN(
                model.energy,
                model.starts,
                sl.GradientDescent(50, step_size=size),
            ).eval()
            for size in torch.logspace(-5, -2, 13).tolist()
        ]
        validation = clusters.held_out("validation", device)
        converged = min(
            descents[8:],
            key=lambda descent: clusters.cost(descent, *validation),
        )
        tuned = min(
            descents, key=lambda descent: clusters.cost(descent, *validation)
        )
        row |= {
            "HMC samples": sl.oracle_cost(draws[0], y).item(),
            "fixed long steps": clusters.cost(converged, x, y),
            "fixed tuned steps": clusters.cost(tuned, x, y),
        }
    return row


chosen = recipes if "all" in variants else variants
settings = [
    run
    for name in chosen
    for run in grid(variant=name, **recipes[name], seed=chapter.seeds)
]
live = chapter.run("other_claims", measure, settings)
recorded = chapter.recorded("other_claims")

# %% [markdown]
# ## Hypernetwork, softplus and a flat start
#
# The paper finds that feeding $x$ and $y$ side by side into one MLP works much worse than the
# hypernetwork {eq}`hyper`, and that end-to-end training needs softplus in place of the rectified linear unit (ReLU). Concatenation lets $x$ shift
# the first layer's kinks; the hypernetwork can also turn them. Each alternative gets the tuning of
# Table 1.
#
# The last three rows ask what could give SMLE the single basin that the paper found. They are deliberate ablations, not tuned models. With a *flat start*, the first layer begins about as flat as a default
# linear layer. With a *low rate*, Adam runs at its default of 0.001. The last row makes both changes.

# %% tags=["hide-input", "nbval-ignore-output"]
groups = recorded.groupby("variant", sort=False)
columns = {
    "recorded": groups.cost.agg(interval, 4),
    "this run": live.groupby("variant").cost.agg(interval, 4),
    "one minimum (%)": groups["one minimum"].agg(interval, 0),
}
table(
    pd.DataFrame(columns, groups.size().index),
    "The Oracle-8 cost, and the share of 200 inputs whose energy has one minimum.",
)

# %% tags=["hide-input"]
costs = by_seed(recorded, "cost", "variant")
extra = costs["E2E, concatenation"] - costs["E2E, MLP"]
chapter.claim(
    "concatenation is within 5%.", positive(costs["E2E, MLP"] / 20 - extra)
)
extra = costs["E2E, MLP, ReLU"] - costs["E2E, MLP"]
chapter.claim("ReLU costs more than softplus.", positive(extra))
single = by_seed(recorded, "one minimum", "variant")
flat, slow, both = (f"SMLE, MLP, {name}" for name in ablations)
chapter.claim(
    "a low rate gives most inputs one minimum.", positive(single[slow] - 50)
)
chapter.claim(
    "it gives more of them than a flat start does.",
    positive(single[slow] - single[flat]),
)
midpoint = chapter.recorded("floors").set_index("k")["best points"][1]
chapter.claim(
    "with both, the cost is under half the midpoint's.",
    positive(midpoint / 2 - costs[both]),
)
chapter.glue(both=costs[both].mean(), midpoint=midpoint)

# %% [markdown]
# **Concatenation comes within 5% of the hypernetwork** on our data, where $x$ only moves the clusters. **ReLU** trains end to end, but worse than softplus.
#
# **A low learning rate gives the paper's single basin**, within our 600 updates. A flat start alone does so far less often, and varies widely with the seed. With both changes, nearly every input has one basin. Even then the
# cost is {glue:text}`both:.3f`, where the midpoint's is {glue:text}`midpoint:.3f`, so our descents do not all end midway between the clusters. The paper's energy may simply have been trained too little, but these runs cannot show that it was.
#
# ## Two peaks from one minimum
#
# The paper says that an energy with one minimum can still give predictions with two modes, because its descents stop early. Having a prediction near each mode would be no test of that, since scattered points have one too.
# So we descend from 500 starts for each input, and count the ends within $\sigma$ of each mode and of their midpoint. The predictions have *two peaks* if each mode has over twice as many as the midpoint. The first two
# rows show what this test makes of points that have no peaks, and of the data. Even the data fail it where the modes are close.

# %% tags=["hide-input"]
few, starts = many_starts("cpu")
targets = clusters.MIXTURE.targets(few, 500, generator=seeded(0))
controls = {
    "uniform points": percent(two_peaks(few, starts)),
    "the data": percent(two_peaks(few, targets)),
}
given = 100 * recorded["one minimum, two peaks"] / recorded["one minimum"]
given = given.groupby(recorded.variant, sort=False)
peaks = {
    "of all inputs": groups["two peaks"].agg(interval, 0),
    "of those with one minimum": given.agg(interval, 0),
}
peaks = pd.DataFrame(peaks).loc[["E2E, GMM", "E2E, MLP", both]]
plain = pd.Series(controls).map("{:.0f}".format).to_frame("of all inputs")
table(
    pd.concat([plain, peaks]),
    "The percentage of inputs whose points have two peaks.",
    "points",
)

# %% tags=["hide-input"]
chapter.claim("uniform points mostly fail.", controls["uniform points"] < 10)
for variant in ("E2E, GMM", "E2E, MLP"):
    chapter.claim(
        f"for {variant}, most inputs with one minimum have two peaks.",
        positive(given.get_group(variant) - 50),
    )
chapter.claim(
    "SMLE's single basin seldom does.", positive(5 - given.get_group(both))
)

# %% [markdown]
# **This claim reproduces.** Trained end to end, an energy often has a single minimum, and for most of those inputs its predictions still have two peaks. The single basin of SMLE is descended to the bottom, and almost never gives two.
#
# ## Minimising, sampling and line search
#
# For energies fitted by SMLE, the paper reports that minimising from random starts beats sampling,
# and that line search helps a little. The table scores the same energies four ways. *Long* steps are
# the best fixed step size on validation from 0.001 to 0.01, taken 50 times.
# *Tuned* steps may be as short as 0.00001.

# %% tags=["hide-input"]
ways = ["line search", "fixed long steps", "fixed tuned steps", "HMC samples"]
fitted = recorded[recorded.variant.isin(["SMLE, GMM", "SMLE, MLP"])].rename(
    columns={"cost": ways[0]}
)
long = fitted.melt("variant", ways, "predictor")
table(
    summary(long, "value", "predictor", "variant", digits=4),
    "The Oracle-8 cost of four ways to predict from the same energies.",
)

# %% tags=["hide-input"]
for variant, runs in fitted.groupby("variant"):
    wins = [positive(runs[way] - runs["HMC samples"]) for way in ways[:3]]
    chapter.claim(f"for {variant}, sampling beats all three.", all(wins))
    helps = positive(runs["fixed long steps"] - runs["line search"])
    chapter.claim("line search is no better than long steps.", not helps)

# %% [markdown]
# **Neither claim reproduces.** Sampling by Hamiltonian Monte Carlo (HMC) beats every way of minimising, because eight samples spread over the clusters and eight minimisers coincide. For the
# same reason line search, which converges best, does no better than fixed steps. With the GMM, steps too short to converge do better still. Scored by its samples, SMLE comes close to end-to-end
# training, so most of the gap in Table 1 is due to how the paper predicts from it.
#
# ## Easier to tune
#
# One measure of ease is the chance that a random setting ends near the method's own best. The tuning
# of Table 1 gave every cell the same draws, so it answers that directly.

# %% mystnb={"figure": {"caption": "The share of random settings whose validation cost is within a given factor of the best for the same method and energy. Higher is easier to tune."}, "image": {"alt": "Four rising step curves, one for each cell of Table 1, of share of settings against cost relative to the best."}} tags=["hide-input"]
main = chapter.recorded("table1_tuning")
main = main.assign(variant=main.method + ", " + main.energy)
main = main.assign(
    relative=main.validation
    / main.groupby("variant").validation.transform("min")
)
figure, panel = plt.subplots()
for (variant, rows), style in zip(
    main.groupby("variant"), ["-", "--", "-.", ":"], strict=True
):
    sns.ecdfplot(
        rows.relative.clip(upper=100), label=variant, ls=style, lw=2, ax=panel
    )
panel.set(
    xlim=(1, 2),
    ylim=(0, 1.02),
    xlabel="cost relative to the best setting",
    ylabel="share of settings",
)
panel.legend(loc="lower right")
plt.show()

# %% tags=["hide-input"]
near = {
    f"within {limit - 1:.0%}": main.relative <= limit
    for limit in (1.1, 1.25, 2)
}
counts = pd.DataFrame(near).groupby(main.variant, sort=False)
table(
    counts.sum().assign(draws=counts.size()),
    "How many random settings end near their cell's best cost.",
)

# %% [markdown]
# **By this measure, we see no sign that end-to-end training is easier to tune.** With the MLP the two methods are about
# level. With the GMM energy more of SMLE's settings end near its best, perhaps because its sampler adapts its own step size, while a
# descent whose first steps are too long may never recover. Sixteen draws can show only a large difference. The ranges
# are ours, and a reader who tunes HMC by hand may find otherwise.
#
# ## Two small claims
#
# The paper warns that mixture components which coincide never part, and notes that the MLP works well
# with no input at all. Both can be seen on the targets of a single input.

# %% tags=["nbval-ignore-output"]
generator = torch.Generator().manual_seed(seed)
x = torch.zeros(256, 5, device=device)
y = sl.datasets.ConditionalMixture().targets(x, 25, generator=generator)
energies = {
    "GMM, apart": sl.GMMEnergy(5, 2, generator=generator),
    "GMM, coincident": sl.GMMEnergy(5, 2, generator=generator),
    "MLP without x": sl.MLPEnergy(
        0, 2, activation="relu", generator=generator
    ),
}
torch.nn.init.constant_(energies["GMM, coincident"].means.bias, 0.5)
minima = {}
for name, energy in energies.items():
    chains = sl.UniformStarts(4, 2)(x, generator=generator)
    learner = sl.StochasticMLE(energy, chains, domain=sl.Box(), warmup=5).to(
        device
    )
    data = x, y, torch.arange(256, device=device)
    sl.train(
        learner,
        data,
        steps=250,
        batch_size=32,
        learning_rate=0.02,
        generator=generator,
    )
    minima[name] = landscapes.count_minima(energy, x[:1]).item()
    fit = landscapes.log_likelihood(energy, x, y)
    print(f"{name:>15}: log likelihood {fit:.2f}, minima {minima[name]}")

# %% tags=["hide-input"]
chapter.claim(
    "coincident components stay together.", minima["GMM, coincident"] == 1
)
chapter.claim(
    "the MLP without x finds both modes.", minima["MLP without x"] == 2
)
chapter.agrees(live, "other_claims", ["variant"], "cost", margin=5e-4)

# %% [markdown]
# Identical components receive identical gradients, so nothing can separate them.
#
# ## Exercises
#
# 1. Coincident components stay together for a simple reason. Check that their gradients are exactly equal.
# 2. Of the gap between SMLE and end-to-end training with the MLP, what share does predicting by samples close?

# %% [markdown]
# **Solution 1.** Both components explain each target equally well, so each gets half of its pull.

# %% Solution to exercise 1 tags=["hide-cell"]
twins = sl.GMMEnergy(5, 2).to(device)
torch.nn.init.constant_(twins.means.bias, 0.5)
(pull,) = torch.autograd.grad(twins(x, y).mean(), twins.means.bias)
print(torch.equal(*pull.view(2, 2)))

# %% [markdown]
# **Solution 2.** Most of it. The density is good, and descending it throws the spread away.

# %% Solution to exercise 2 tags=["hide-cell"]
means = groups[["cost", "HMC samples"]].mean()
descent, samples = means.loc["SMLE, MLP"]
print(f"{(descent - samples) / (descent - means.cost['E2E, MLP']):.0%}")

# %% [markdown]
# **Try next.** Run the low learning rate yourself:
#
# ```bash
# python3 run.py reproduce other_claims -p variants "['SMLE, MLP, low rate']"
# ```
