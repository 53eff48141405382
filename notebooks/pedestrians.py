# %% [markdown]
# # Pedestrian paths
#
# *This chapter needs a clone, where `python3 run.py reproduce pedestrians` runs it.*
#
# The paper leaves high-dimensional outputs to future work. Does a randomized structured prediction energy network (SPEN) hold up on a public
# benchmark where every answer is a whole path?
#
# Someone who walks towards a wall may turn left or turn right. The average of
# those futures is a path that nobody takes, so a forecaster returns several, and is judged by the one
# that comes closest. That is the Oracle-K cost.
#
# ## The task
#
# The ETH/UCY recordings, annotated by Pellegrini et al. and Lerner et al., follow people in five outdoor
# scenes. A model sees 8 positions of a walker and of those nearby, and returns $K = 20$ futures of 12
# positions. The two standard scores are the least *average displacement error* and the least *final
# displacement error*, in metres. With $d_{k,t}$ the distance from future $k$ to the truth at step $t$,
#
# $$
# \begin{aligned}
# \mathrm{minADE} &= \min_k \frac1{12} \sum_{t=1}^{12} d_{k,t}, \\
# \mathrm{minFDE} &= \min_k d_{k,12}.
# \end{aligned}
# $$ (ade)
#
# Each scene is tested in turn. The model trains on the early frames of the other recordings, and its
# checkpoint is chosen on their late frames, the *validation frames*. Every window of 20 frames with at
# least two complete walkers counts.
#
# So that it needs no download, this chapter runs on generated walkers, who turn left, turn right or keep
# straight on. The recorded results on ETH/UCY come after, from the same code.

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
scenes = ["forks"]  # also eth, hotel, univ, zara1, zara2
folder = ""  # holds eth-ucy/; if empty, it is downloaded
fork_steps = 400
scene_steps = 4000

# %% Set-up tags=["hide-cell"]
import matplotlib.pyplot as plt
import pandas as pd

from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.records import half_width, interval
from spenlib.experiments.sweeps import grid

chapter = Chapter("pedestrians", globals())
scores = ["minADE", "minFDE"]

# %%
from pathlib import Path


def source(scene):
    steps = fork_steps if scene == "forks" else scene_steps
    return {
        "scene": scene,
        "folder": folder and str(Path(folder, "eth-ucy")),
        "steps": steps,
    }


scene, data_folder, steps = source(scenes[-1]).values()

# %% [markdown]
# ## The model
#
# A model that is tested in a street it has never seen should not care where north is. So each path is
# moved, turned and scaled into the *walker's frame*, in which the walker stands at the origin, faces along
# the first axis and takes steps of about the same length as everyone else. An encoder reads the walker's
# own steps in that frame, and attends to the six nearest people, since companions tend to stay together.
#
# The SPEN does not output 24 coordinates. It outputs a *code* $c$ of 12 numbers: six weights for each axis,
# on learned smooth curves $b_j$. They give the departure from walking on at the last velocity $v$:
#
# $$
# y_t = y_0 + t v + F \sum_{j=1}^{6} c_j\, b_j(t).
# $$ (walker-code)
#
# Here $y_0$ is the last position seen, and $F$ turns and scales from the walker's frame back to the ground.
# The predictor itself is three of the library's parts. Twenty learned starts move with the encoded input,
# and each takes two steps down an energy.

# %%
import torch

import spenlib as sl
from notebooks.support import forecaster, paths

generator = torch.Generator().manual_seed(seed)
encoder = forecaster.Encoder(generator)  # gives 128 numbers a walker
common = {"region": sl.Gaussian(), "generator": generator}
starts = sl.LearnedStarts(k=20, dim=12, x_dim=128, **common)
starts.points.data *= 0.5  # most people depart little from a straight line
spen = sl.RandomizedSPEN(
    sl.MLPEnergy(x_dim=128, y_dim=12, sharpness=3, **common),
    starts,
    sl.GradientDescent(steps=2, step_size=0.3),
    encoder=encoder,
)
model = forecaster.Forecaster(spen).to(device)  # adds the curves

# %% [markdown]
# The loss is the benchmark's own score {eq}`ade`: minADE plus half of minFDE. Only the two futures that win
# those minima get a gradient, so each start comes to specialise in one kind of future. `model.loss` uses
# `spen.select` to back-propagate through the winners alone, and gives the same number as these lines.


# %%
def least_errors(futures, truth):
    """Futures are (B, K, 12, 2), and the truth is (B, 12, 2)."""
    distance = (futures - truth[:, None]).norm(dim=-1)
    return distance.mean(-1).amin(1).mean(), distance[..., -1].amin(1).mean()


train, validation, test = (
    sl.datasets.Tracks(*(part.to(device) for part in split))
    for split in paths.load(scene, data_folder)
)
paths.train(model, train, validation, steps, generator)

past, future, *others = (part[:2000] for part in test[:4])
futures = model(past, *others).detach()
ade, fde = least_errors(futures, future)
torch.testing.assert_close(model.loss(past, future, *others), ade + fde / 2)

# %% [markdown]
# The recordings are small, so `paths.train` makes the most of them. It mirrors and rescales tracks, and adds
# noise to some, as a less careful annotator would. Real recordings are also replayed backwards and half as
# fast again, with the `paces` of `load_eth_ucy`. The linear layers are trained by [SOAP](https://arxiv.org/abs/2409.11321),
# which is Adam in rotated coordinates. The encoder and the curves are in `notebooks/support/forecaster.py`,
# and the training is in `paths.py` beside it.

# %% mystnb={"figure": {"caption": "Twenty futures for each of two test walkers of this run. One fan must serve whichever way the walker turns, and the closest future alone is scored."}, "image": {"alt": "Two panels. In each, an observed path fans out into twenty predicted paths, and the true future follows one of them."}} tags=["hide-input"]
# The walkers at these quantiles of turning, from right to left, whatever their errors.
heading, onward = past[:, -1] - past[:, -3], future[:, -1] - past[:, -1]
turning = heading[:, 0] * onward[:, 1] - heading[:, 1] * onward[:, 0]
shown = turning.argsort()[[int(share * len(past)) for share in (0.1, 0.9)]]
figure, axes = plt.subplots(1, 2, figsize=(5.5, 3))
for panel, row in zip(axes, shown, strict=True):
    seen, truth, fan = (part[row].cpu() for part in (past, future, futures))
    closest = fan[(fan - truth).norm(dim=-1).mean(1).argmin()]
    lines = panel.plot(fan[..., 0].T, fan[..., 1].T, c="C0", lw=0.8, alpha=0.6)
    lines[0].set_label("predicted")
    panel.plot(*closest.T, c="C1", lw=3, label="closest")
    panel.plot(*seen.T, "o-", c="black", ms=3, label="observed")
    panel.plot(*truth.T, "x", c="black", ms=4, label="true future")
    panel.set_aspect(1, adjustable="datalim")
    panel.set_xlabel("x (m)")
axes[0].set_ylabel("y (m)")
figure.legend(
    *panel.get_legend_handles_labels(),
    loc="outside lower center",
    ncols=4,
    columnspacing=1,
)
plt.show()

# %% [markdown]
# ## What it is compared with
#
# *Constant velocity* repeats the last step, and has one future. *K heads* has the same encoder, curves,
# loss, training steps and seeds as the SPEN, and outputs the 20 codes directly, with no energy. On the
# generated walkers we also train the paper's predictor, whose starts are independent random draws.
# Training on them is kept short, so that table shows how quickly each model learns, not how well it can do.

# %% tags=["hide-input", "nbval-ignore-output"]
methods = ["SPEN", "K heads", "constant velocity"]
settings = [
    run
    for s in chapter.seeds
    for name in scenes
    for run in grid(
        method=methods
        + ["SPEN, independent starts" if name == "forks" else paths.NOISY],
        **source(name),
        seed=s,
    )
]
live = chapter.run("pedestrians", paths.trial, settings)
table(
    live.groupby(["scene", "method"], sort=False)[scores]
    .mean()
    .map("{:.3f}".format),
    "Errors on the test walkers of this run, in metres.",
)

# %% tags=["hide-input"]
chapter.agrees(
    live, "pedestrians", ["method", "scene", "steps"], "minADE", margin=0.02
)
cost = live[live.scene == scene].groupby("method").minADE.first()
built = paths.least_errors(model, test)[:, 0].mean().item()
chapter.claim(
    "the model built above scores as the table's SPEN.",
    abs(built - cost["SPEN"]) < 0.01,
)
if scene == "forks":
    chapter.claim(
        "learned starts beat independent ones.",
        cost["SPEN"] < cost["SPEN, independent starts"],
    )

# %% [markdown]
# ## Recorded results on ETH/UCY
#
# Our rows are the mean of three seeds, with its
# 95% interval. The other rows are as published, and the last column says how their test differs from ours.

# %% tags=["hide-input"]
recorded = chapter.recorded("pedestrians")
every = recorded[recorded.scene != "forks"]
real = every[every.method != paths.NOISY]
by_seed = real.groupby(["method", "seed"], sort=False)[scores].mean()
means = by_seed.groupby("method", sort=False).agg(
    lambda values: interval(values, 3)
)
means.loc["constant velocity"] = (
    by_seed.loc["constant velocity"].mean().map("{:.3f}".format)
)
means["protocol"] = ["ours", "ours", "one future"]
published = {
    "EigenTrajectory": ("0.21", "0.34", "same tracks"),
    "MoFlow": ("0.20", "0.32", "same tracks, second-hand"),
    "DDTA": ("0.19", "0.32", "not stated"),
    "NMRF": ("0.19", "0.32", "other: eth at 0.4 s"),
    "AgentFormer": ("0.23", "0.39", "other: lone walkers too"),
}
table(
    pd.concat([means, pd.DataFrame(published, means.columns).T]),
    "Errors in metres, best of 20, averaged over the five scenes.",
    "method",
)

# %% [markdown]
# - EigenTrajectory {cite:p}`bae2023`,
#   in its variant with a latent energy-based model, is the source of
#   our data files, and its loader cuts the same windows.
# - [MoFlow](https://arxiv.org/abs/2503.09950) (Fu et al., 2025)
#   is a flow-matching model. We have its figures and its counts of test tracks
#   from a third party's notes, and have not checked them against the paper's table.
# - [DDTA](https://github.com/mjq-520/DDTA-Trajectory-Prediction-V1.0)
#   is a diffusion model with time-frequency analysis. Its repository gives the
#   figures, but not which tracks were tested.
# - [NMRF](https://github.com/AdaCompNUS/NMRF_TrajectoryPrediction) (Fang et al., 2025),
#   a neural Markov random field, tests on another version of *eth*, as explained
#   below. Its row is our average of the five scenes in its repository.
# - AgentFormer {cite:p}`yuan2021` also counts the windows that hold only one walker.
#
# In the next table, the stride is the 90th
# percentile of the distance between two positions.

# %% tags=["hide-input"]
by_scene = real.groupby(["scene", "method"], sort=False)[scores].mean()
text = by_scene.map("{:.3f}".format)
each = (text.minADE + " / " + text.minFDE).unstack(sort=False)[
    ["SPEN", "K heads"]
]
facts = real.groupby("scene")[["tracks", "stride"]].first()
each["test tracks"], each["stride (m)"] = facts.tracks, facts.stride.round(2)
table(
    each,
    "minADE / minFDE in metres for each test scene, as the mean of three seeds.",
)

# %% tags=["hide-input"]
ours, gap = by_seed.loc["SPEN"], by_seed.loc["SPEN"] - by_seed.loc["K heads"]
seconds = real.groupby("method").cpu_seconds.mean()
chapter.glue(
    ade=ours.minADE.mean(),
    fde=ours.minFDE.mean(),
    ade_gap=interval(1000 * gap.minADE, 1),
    fde_gap=interval(1000 * gap.minFDE, 1),
    spen_seconds=seconds["SPEN"],
    heads_seconds=seconds["K heads"],
    eth_tracks=facts.tracks["eth"],
    eth_stride=facts.stride["eth"],
    other_stride=facts.stride.drop("eth").max(),
)
# A published 0.19 / 0.32 may stand for as little as 0.185 / 0.315.
chapter.claim(
    "both of the SPEN's intervals lie below the lowest published figures above.",
    (ours.mean() + ours.agg(half_width) < [0.185, 0.315]).all(),
)
chapter.claim(
    "the SPEN and K heads cannot be told apart on ETH/UCY.",
    (gap.mean().abs() < gap.agg(half_width)).all(),
)

# %% [markdown]
# ### The time step of eth
#
# The benchmark is usually described as having one position every 0.4 s. That holds for four scenes, but in
# *eth* a step is 0.67 s. The original annotations are on every sixth frame of the video, which their authors
# give as 0.4 s, and the benchmark's file interpolates them at every tenth, as
# [users of the data have noticed](https://github.com/StanfordASL/Trajectron-plus-plus/issues/67). The data agree:
# the stride in *eth* is {glue:text}`eth_stride:.2f` m, and at most {glue:text}`other_stride:.2f` m elsewhere.
# So a forecast there reaches 8 s ahead, not 4.8 s. We keep the file as it is, as EigenTrajectory does. A
# result on the original annotations, such as NMRF's, is for a shorter forecast.
#
# ### With a tracker's error
#
# The benchmark's positions are smoother than any tracker's. People marked a walker now and then, and the positions between those marks were interpolated.
# We call a test track *interpolated* if its last two observed steps agree within a millimetre. From {glue:text}`fewest:.0%` of a scene's tracks to {glue:text}`most:.0%` are.
# Some of those walkers stand still. For the others, the last step already points at a later mark, which a model can learn.
#
# To see what that is worth, we add Gaussian noise of 1 cm to every observed coordinate of the test tracks, and leave the true futures alone. We also train a SPEN with such noise on half of its tracks.

# %% tags=["hide-input"]
noisy = [f"noisy_{score}" for score in scores]
both = every.groupby(["method", "seed"], sort=False)[scores + noisy].mean()
shown = both.groupby("method", sort=False).mean().map("{:.3f}".format)
columns = {
    "as given": shown.minADE + " / " + shown.minFDE,
    "with 1 cm of noise": shown.noisy_minADE + " / " + shown.noisy_minFDE,
}
table(
    pd.DataFrame(columns),
    "minADE / minFDE in metres, as the mean of five scenes and three seeds.",
)

# %% tags=["hide-input"]
shares = real.groupby("scene").interpolated.first()
plain, hardened = both.loc["SPEN"], both.loc[paths.NOISY]
chapter.glue(
    fewest=shares.min(),
    most=shares.max(),
    noisy_ade=interval(plain.noisy_minADE, 3),
    noisy_fde=interval(plain.noisy_minFDE, 3),
    noisy_gain=interval(1000 * (plain - hardened).noisy_minADE, 1),
    clean_loss=interval(1000 * (hardened - plain).minADE, 1),
)
chapter.claim(
    "with that noise, neither SPEN is shown to be below those figures.",
    not any(
        (one.mean() + one.agg(half_width) < [0.185, 0.315]).all()
        for one in (plain[noisy], hardened[noisy])
    ),
)

# %% [markdown]
# With the noise, the SPEN's errors rise to {glue:text}`noisy_ade` m and {glue:text}`noisy_fde` m. Training with it makes no clear difference: it gains {glue:text}`noisy_gain` mm of minADE there, and loses
# {glue:text}`clean_loss` mm on the tracks as given. With the noise, both models are only level with the lowest published figures, so our recipe stays without it. We do not know how much the published models would lose to the same noise.
#
# ## Verdict
#
# The SPEN averages {glue:text}`ade:.3f` m and {glue:text}`fde:.3f` m, after {glue:text}`spen_seconds:.0f` s on
# one core for each scene. That is a little below every published figure in the table. **This holds for the benchmark's smooth tracks as they are given**, and not with 1 cm of noise on them. The intervals
# cover the seeds only. They say nothing about other walkers, and a fifth of each average rests on the
# {glue:text}`eth_tracks:.0f` overlapping tracks of *eth*, so this does not establish a better method.
#
# **The plain K-head network does as well**, in {glue:text}`heads_seconds:.0f` s. Seed for seed, the SPEN's error
# minus that of the heads is {glue:text}`ade_gap` mm in minADE and {glue:text}`fde_gap` mm in minFDE. So the
# credit goes to what they share: the Oracle-K cost, the encoder and the training. The energy adds nothing
# measurable here.
#
# Two more things may make these scores kinder than a new street would be.
#
# - **One design serves all five scenes.** It was chosen on the validation frames and on the two recordings
#   that are never tested, then frozen and tested once. But a scene's validation frames are part of that scene
#   when its turn comes to be tested.
# - **The scenes were not new to us.** We had seen the test results of an earlier model, and we knew the time
#   step of *eth* when we added the faster replay.
#
# ## Exercises
#
# The solutions use the model and the test walkers of this run.
#
# 1. The two scores each choose their own best future. How much larger is the final error if it must come
#    from the future with the least average error?
# 2. How much does "best of 20" give with no learning at all? Turn the constant-velocity future by 20 angles
#    from −1 to 1 radian, and score that fan.
# 3. Score the SPEN's starts, and its codes after each step of descent: `trajectory=True` returns them all.
#    If descent lowers the error, does that show that a model needs an energy?

# %% [markdown]
# **Solution 1.** It is larger, because the future that is closest on average need not end closest.

# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
distance = (futures - future[:, None]).norm(dim=-1)
best = distance.mean(-1).argmin(1, keepdim=True)
tied = distance[..., -1].gather(1, best).mean()
print(f"Final error: {fde:.3f} m if chosen apart, {tied:.3f} m if not")

# %% [markdown]
# **Solution 2.** The fan removes over half of the error with no learning, so best of 20 flatters any method.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
straight = forecaster.constant_velocity(past)
last = past[:, None, -1:]
turns = (1j * torch.linspace(-1, 1, 20, device=device)).exp()[:, None]
fan = last + torch.view_as_real(torch.view_as_complex(straight - last) * turns)
sets = {"straight on": straight, "fan": fan, "SPEN": futures}
for name, guesses in sets.items():
    print(f"{name}: minADE {least_errors(guesses, future)[0]:.3f} m")

# %% [markdown]
# **Solution 3.** It does not. These starts were trained to be moved. The fair test is a model trained with no descent, which is the row for K heads.

# %% Solution to exercise 3 tags=["hide-cell", "nbval-ignore-output"]
iterates = spen(forecaster.features(past, *others), trajectory=True)
for step, codes in enumerate(iterates):
    error = least_errors(model.decode(codes, past), future)[0]
    print(f"Step {step}: minADE {error:.3f} m")

# %% [markdown]
# **Try next.** This downloads the data, trains with *zara1* left out, and draws real walkers:
#
# ```bash
# python3 run.py reproduce pedestrians -p scenes "[zara1]"
# ```
