# %% [markdown]
# # Pedestrian paths
#
# The paper leaves high-dimensional outputs to future work. Does a randomized SPEN hold up on a hard
# public benchmark?
#
# ## The task
#
# The ETH/UCY recordings, annotated by Pellegrini et al. and Lerner et al., follow people in five outdoor
# scenes. A model sees 8 positions of a walker, 0.4 s apart, and returns $K = 20$ futures of 12 positions.
# Both standard scores are Oracle-20 costs, in metres:
#
# $$
# \mathrm{minADE} = \min_k \frac1{12} \sum_{t=1}^{12} \lVert y_{k,t} - y^*_t \rVert,
# \qquad
# \mathrm{minFDE} = \min_k \lVert y_{k,12} - y^*_{12} \rVert.
# $$ (ade)
#
# Each scene is tested in turn. The model trains on the early frames of the other recordings, and its
# checkpoint is chosen on their late frames. Every window of 20 frames with at least two complete walkers counts.
#
# ## The model
#
# - **The walker's frame.** Paths are turned to the walker's heading and scaled by its speed. The output is a
#   departure from constant velocity, as 12 weights on learned smooth curves.
# - **Neighbours.** The observed paths of the six nearest people are encoded and averaged, the nearer counting more.
# - **The predictor.** A hypernetwork energy {eq}`hyper` on the encoded input, and three steps of descent.
#   With *starts from x*, the learned starts also move with the input, and take two steps. The K-head network
#   shares everything else.
# - **Training.** minADE plus half of minFDE, on tracks that are mirrored, rescaled and sometimes roughened.
#
# The widths, loss weight and weight decay were chosen on `crowds_zara03` and `uni_examples`, the two recordings
# that are never a test scene. The augmentation was fixed beforehand.
#
# ## A run with no download
#
# By default this chapter trains on generated walkers, who turn left, turn right or keep straight on.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
seeds = 1
scenes = ["forks"]  # also eth, hotel, univ, zara1, zara2
folder = ""  # holds eth-ucy/; if empty, it is downloaded
fork_steps = 1000
scene_steps = 8000

# %% tags=["hide-cell"]
from pathlib import Path

import matplotlib.pyplot as plt

from notebooks.support import paths
from notebooks.support.chapter import Chapter
from notebooks.support.records import interval
from spenlib.experiments.sweeps import grid

chapter = Chapter("pedestrians", globals())


def source(scene):
    steps = fork_steps if scene == "forks" else scene_steps
    return {"scene": scene, "steps": steps, "folder": folder and str(Path(folder, "eth-ucy"))}


# %% tags=["nbval-ignore-output"]
methods = list(paths.METHODS)
settings = [
    run
    for s in chapter.seeds
    for scene in scenes
    for run in grid(method=methods, **source(scene), seed=s)
]
live = chapter.run("pedestrians", paths.trial, settings)
live.groupby(["scene", "method"], sort=False)[["minADE", "minFDE"]].mean().round(3)

# %% mystnb={"figure": {"caption": "Twenty futures from the SPEN with learned starts, for four test walkers of this run."}, "image": {"alt": "Four panels. In each, an observed path fans out into twenty predicted paths, and the true future follows one of them."}} tags=["hide-input"]
model, test = paths.fit("SPEN, learned starts", **source(scenes[-1]), seed=seed, device=device)
past, future, *others = (part[:: len(part) // 4][:4] for part in test[:4])
futures = model(past, *others).detach().cpu()
figure, axes = plt.subplots(1, 4, figsize=(8.5, 2.8))
for panel, seen, truth, predicted in zip(axes, past.cpu(), future.cpu(), futures, strict=True):
    lines = panel.plot(predicted[..., 0].T, predicted[..., 1].T, c="C0", lw=0.8, alpha=0.7)
    lines[0].set_label("predicted")
    panel.plot(*seen.T, "o-", c="black", ms=2.5, label="observed")
    panel.plot(*truth.T, "s--", c="C3", ms=2.5, label="true future")
    panel.set_aspect(1, adjustable="datalim")
    panel.set_xlabel("x (m)")
axes[0].set_ylabel("y (m)")
figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3)
plt.show()

# %% [markdown]
# ## Recorded results on ETH/UCY
#
# Each cell is minADE / minFDE, the mean of three seeds. The average is over scenes, with intervals over seeds.

# %% tags=["hide-input"]
recorded = chapter.recorded("pedestrians")
real = recorded[recorded.scene != "forks"]
by_scene = (
    real.groupby(["method", "scene"], sort=False)[["minADE", "minFDE"]].mean().map("{:.2f}".format)
)
table = (by_scene.minADE + " / " + by_scene.minFDE).unstack(sort=False)
by_seed = (
    real.groupby(["method", "seed"], sort=False)[["minADE", "minFDE"]]
    .mean()
    .groupby("method", sort=False)
)
table = table.join(by_seed.agg(lambda values: interval(values, 3)))
table.loc["AgentFormer (published)", ["minADE", "minFDE"]] = "0.23", "0.39"
table.loc["EigenTrajectory (published)", ["minADE", "minFDE"]] = "0.21", "0.34"
table.loc["test tracks"] = real.groupby("scene").tracks.first().astype(str)
table.fillna("")

# %% tags=["hide-input"]
chapter.agrees(live, "pedestrians", ["method", "scene", "steps"], "minADE", margin=0.03)
cost = live.groupby("method").minADE.mean()
chapter.claim(
    "learned starts beat independent ones.",
    cost["SPEN, learned starts"] < cost["SPEN, independent starts"],
)
means, seconds = by_seed.mean(), real.groupby("method").cpu_seconds.mean()
chapter.glue(
    ade=means.minADE["SPEN, starts from x"],
    fde=means.minFDE["SPEN, starts from x"],
    spen_seconds=seconds["SPEN, starts from x"],
    heads_seconds=seconds["K heads"],
)

# %% [markdown]
# With starts that move with the input, the SPEN averages {glue:text}`ade:.3f` m and {glue:text}`fde:.3f`
# m after {glue:text}`spen_seconds:.0f` s on one core for each scene. That is level with or better than
# the figures published in the repositories of EigenTrajectory (its LB-EBM variant) and AgentFormer
# {cite:p}`yuan2021`, the best that we have seen. Independent starts, the paper's method, are far behind.
#
# **The plain K-head network does at least as well**, in {glue:text}`heads_seconds:.0f` s. The result
# comes from the Oracle-K cost, coordinated predictions and the walker's frame; the energy adds nothing
# measurable here. Shared learned starts lose mostly on *eth*, whose few walkers are much faster than
# those in training. The row with starts from x was added after the other rows had been tested once, with
# its settings as they stood from the development recordings.
#
# **Try next.** Set `scenes` to `[zara1]` to download the data and draw real walkers.
