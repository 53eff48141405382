# %% [markdown]
# # Tables: the comparison
#
# *This chapter needs a clone, where `python3 run.py reproduce tables_study` runs it.*
#
# `SetRegressor` has many parts ({doc}`own_data`). Does each earn its place? Is the whole better than what people use already? And do its balls hold the target as often as they say?

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
example = "diabetes"  # the table to fit now
folder = ""  # holds uci/; if empty, the three real tables are downloaded
study = False  # True also runs every method on every table

# %% Set-up, and the runs of the study tags=["hide-cell"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from notebooks.support import tables, tables_rivals, tables_study
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.records import half_width, interval, positive
from spenlib.experiments.sweeps import grid

chapter = Chapter("tables_study", globals())
if study:
    runs = {"seed": chapter.seeds, "folder": folder}
    every, real = list(tables.REPORTED), list(tables.REAL)
    single = ["friedman3", "diabetes", *real]
    drawn = [one for one in tables.COVERED if one != "arm"]
    twice = runs | {"seed": range(seed, seed + 2 * seeds)}
    for record, trial, settings in [
        (
            "_ablation",
            tables_study.ablation_trial,
            tables_study.ablation_settings(seed),
        ),
        ("", tables_study.trial, grid(table=every, rows=0, **runs)),
        (
            "_coverage",
            tables_study.trial,
            grid(table=list(tables.COVERED), rows=2000, **twice),
        ),
        (
            "_strained",
            tables_study.strained_trial,
            tables_study.strained_settings(range(seed, seed + 3 * seeds)),
        ),
        (
            "_mixture",
            tables_rivals.cost_trial,
            grid(table=every, method="mixture", **runs),
        ),
        (
            "_boosting",
            tables_rivals.cost_trial,
            grid(table=single, method="boosting", **runs),
        ),
        (
            "_intervals",
            tables_rivals.interval_trial,
            grid(table=drawn, rows=2000, **runs)
            + grid(table=real, rows=0, **runs),
        ),
    ]:
        chapter.run(f"tables{record}", trial, settings)


def recorded(*names):
    parts = [chapter.recorded(f"tables{one}") for one in names]
    return pd.concat(parts, ignore_index=True)


def ratio(logs):
    """Format a geometric mean and its 95% interval."""
    logs = logs.dropna()
    if len(logs) < 2:
        return f"{np.exp(logs.iloc[0]):.2f}" if len(logs) else "–"
    middle, low, high = np.exp(
        logs.mean() + np.r_[0, -1, 1] * half_width(logs)
    )
    return f"{middle:.2f} ({low:.2f}–{high:.2f})"


# %% [markdown]
# ## Two sets of tables
#
# A method that is shaped on a table will look good on it. So the fit was designed and ablated on *development* tables, and is reported on others.
#
# ```{table} Which tables served for what.
# | Use | Tables |
# |---|---|
# | Development | Eleven drawn ones: noise-free, nearly linear, wide, stepped, steep, heavy-tailed, discrete, dirty, with turning modes, with twenty outputs, and Friedman's first. Two real ones: wine cultivars, and the pixels of a flower. |
# | Reported cost | Three from the UCI Machine Learning Repository: the heating load of buildings (energy), the drag of hulls (yacht), and ratings of red wine. Four others that are real: diabetes, breast cancer, the lower halves of digits, and the pixels of a photograph. Three drawn ones: Friedman's third, forking paths, and the arm. |
# | Reported coverage | Six drawn ones, each with 2,000 rows to fit and 20,000 to test. |
# ```
#
# One run splits a table, fits at the defaults, and takes the Oracle-5 cost on the quarter of the rows that was left out.

# %% tags=["nbval-ignore-output"]
import spenlib as sl
from notebooks.support.tables import split

(X, y), (X_test, y_test) = split(example, seed, folder)
estimator = sl.SetRegressor(k=5, random_state=seed, device=device).fit(X, y)
cost = sl.oracle_cost(estimator.predict(X_test), y_test)
print(f"{example}: {len(X)} rows, Oracle-5 cost {cost:.4g}")

# %% [markdown]
# ## What each part earns
#
# To *ablate* a part is to fit without it and see what is lost. Costs on different tables have different units, so we compare ratios, and average their logarithms:
#
# $$
# R = \exp \frac{1}{n} \sum_{i=1}^n \log \frac{\text{cost}_i \text{ without}}{\text{cost}_i \text{ with}}.
# $$ (ablation-ratio)
#
# A part stays if it earns 2% on average or, as a safeguard, 10% in some run. Each development table was cut to 600 rows at most.


# %% tags=["hide-input"]
def effects(rows):
    costs = rows.pivot_table("cost", ["table", "seed"], "part", sort=False)
    return np.log(costs.drop(columns="none").div(costs["none"], axis=0))


kept, gone = effects(recorded("_ablation")), effects(recorded("_deleted"))
# The energy was put in, so its ratio is turned over.
gone["descent on an energy"] = -kept.pop("descent on an energy")
logs = kept[kept.mean().sort_values(ascending=False).index].join(gone)
worst = [
    f"{np.exp(logs[part].max()):.2f}, {logs[part].idxmax()[0]}"
    for part in logs
]
shown = {
    "mean ratio": logs.apply(ratio),
    "largest": worst,
    "kept": ["yes" if part in kept else "no" for part in logs],
}
table(
    pd.DataFrame(shown),
    "Cost without a part over cost with it, with 95% intervals over the "
    "development runs. Above 1, the part helps.",
    "part",
)

# %% [markdown]
# Most of the gain comes from a few parts, and each of those matters on a different kind of table: training the centre first where there is one mode and little noise, Oracle-K training where there are several, and
# fixed points where the target is discrete. That is why most intervals include 1. A single run also varies by several percent, so the smaller safeguards are kept on slight evidence.
# The points for rare modes and the ranks of skewed inputs were tried on the dirty table alone, which has both. SOAP is the optimizer: Adam, in the eigenvectors of the gradients' second moments.
#
# The last row is an exception to the rule. Letting each point descend a learned energy earns enough to pass it, but the gain is within its interval, and the fit takes longer. So `SetRegressor` has no energy: it is a network with $K$ heads, trained on the cost of a randomized structured prediction energy network.
# The other three parts marked "no" are not in the library. Their rows are a kept record, of an earlier fit that had them.
#
# ## Against the rivals
#
# Each rival chooses its settings on 15% of the training rows, by the Oracle-5 cost there.
#
# - A **mixture density network** predicts a mixture of Gaussians by likelihood, with two or six components and two lengths of training. For each row, k-means on 500 draws reduces it to five points.
# - **Quantile gradient boosting** fits trees to five quantiles, and so needs a single target. It chooses between two sets of levels and two depths, and the number of trees.
# - **K heads** is the best of twelve plain networks, over two widths, three lengths of training and two learning rates. It was not run on the three UCI tables.
# - The **earlier fit** is `SetRegressor` with an energy, trial runs and restarts. On the UCI tables it is version 0.1.0, and elsewhere the last version that saved format 2. Its rows and those of K heads are kept records, which a rerun does not repeat.
#
# All methods see the same three splits, so the ratios are paired. We call a win only where the whole interval is on one side of 1.

# %% tags=["hide-input"]
ours = recorded("").query("asked == 0.9").assign(method="ours")
others = recorded("_mixture", "_boosting", "_earlier", "_released")
names = {"SetRegressor": "earlier fit", "tuned K heads": "K heads"}
results = pd.concat([ours, others]).replace({"method": names})
costs = results.pivot_table("cost", ["table", "seed"], "method", sort=False)
rivals = ["mixture", "boosting", "K heads", "earlier fit"]
logs = -np.log(costs[rivals].div(costs["ours"], axis=0))
by_table = logs.groupby("table", sort=False)
shown = by_table.agg(ratio)
shown.loc["all tables"] = by_table.mean().apply(ratio)
table(
    shown,
    "The Oracle-5 cost of SetRegressor over that of each rival, with 95% "
    "intervals over splits or, in the last row, over tables. Under 1 favours "
    "SetRegressor.",
)

# %% mystnb={"figure": {"caption": "The same ratios, one mark for each split. Marks left of the line favour SetRegressor."}, "image": {"alt": "A row of marks for each table, on a logarithmic axis. Most lie left of the line at one."}} tags=["hide-input"]
_, panel = plt.subplots(figsize=(5.5, 6.4))
order = list(by_table.groups)
places = logs.index.get_level_values("table").map(order.index).to_numpy()
for index, (rival, marker) in enumerate(zip(rivals, "os^x", strict=True)):
    heights = places + 0.18 * (index - 1.5)
    panel.plot(np.exp(logs[rival]), heights, marker, ms=5, label=rival)
panel.axvline(1, c="0.4", lw=1)
panel.set_xscale("log", base=2)
panel.set_xticks([1 / 16, 1 / 4, 1, 4, 16], ["1/16", "1/4", "1", "4", "16"])
for row in range(0, len(order), 2):
    panel.axhspan(row - 0.5, row + 0.5, color="0.94", zorder=0)
panel.set_yticks(range(len(order)), order)
panel.set(xlabel="our cost over the rival's", ylim=(len(order) - 0.5, -0.5))
panel.figure.legend(loc="outside upper center", ncols=4, handlelength=1)
plt.show()


# %% tags=["hide-input"]
def listed(marks):
    pairs = [
        f"{rival} on {one}"
        for one, rival in marks.stack().loc[lambda s: s].index
    ]
    return "; ".join(pairs) or "none"


wins = by_table.agg(lambda one: one.count() > 1 and positive(-one))
losses = by_table.agg(lambda one: one.count() > 1 and positive(one))
means = costs.groupby("table", sort=False).mean()
behind = means["ours"] / means[rivals[:3]].min(axis=1)
chapter.glue(
    wins=int(wins[rivals[:3]].sum().sum()),
    pairs=int(by_table.mean()[rivals[:3]].count().sum()),
    losses=listed(losses.astype(bool)),
    behind_on=", ".join(
        f"{one} ({times:.2f} times)"
        for one, times in behind.items()
        if times > 1.05
    ),
    earlier=(means["ours"] / means["earlier fit"]).mean(),
)
overall = [one for _, one in by_table.mean().items()]
chapter.claim(
    "over all tables, it cannot be told from any rival or the earlier fit.",
    not any(positive(one) or positive(-one) for one in overall),
)
live = pd.DataFrame({"table": [example], "cost": [cost]})
chapter.agrees(live, "tables", ["table"], "cost", margin=0.2 * cost)

# %% [markdown]
# Of the {glue:text}`pairs:.0f` pairs of a table and a rival, the intervals support a win in {glue:text}`wins:.0f`. The losses that they support are: {glue:text}`losses`.
# **Over all the tables together, no lead is shown**, since every interval of the last row holds 1.
# The table's ratios are geometric means. The plain mean over the tables puts the cost at {glue:text}`earlier:.2f` of the earlier fit's. One split of the yacht table sways it: there the cost varies tenfold with the seed alone.
#
# It is not the best everywhere. By mean cost, it is more than 5% behind its best rival on {glue:text}`behind_on`. On the small tables, one or two test rows can make most of a cost, so three splits
# cannot settle these either way. The splits also share rows, which makes the intervals somewhat too narrow. If your table is small, cross-validate a rival as well.
#
# Four choices were made with these tables or those of the next section in view: to give up the average of the networks where it costs more than they do, to start each network's offsets without its held-out rows,
# to measure the gain of averaging at each quantile, and to tell the end of a tail from a rare mode. So the yacht, the forks, the photograph, the breast cancer and the exact roots are not a clean test.
#
# ## Coverage
#
# Without a calibration set, the radii rest on an estimate ({doc}`own_data`). Here is how far the share of new targets that they hold is from the share asked for.

# %% tags=["hide-input"]
covered = recorded("_coverage")
covered["miss"] = 100 * (covered.covered - covered.asked)
shown = covered.pivot_table(
    "miss", "table", "asked", aggfunc=lambda v: interval(v, 1), sort=False
).rename(columns="asked {:.0%}".format)
misses = covered.miss.abs()
shown["worst fit"] = misses.groupby(covered.table).max().round(1)
table(
    shown,
    "Coverage less the rate asked, in points, with 95% intervals over six "
    "fits to 2,000 rows.",
)

# %% [markdown]
# **Conformalised quantile regression** (CQR) is the usual way to get such a promise. It boosts trees for a low and a high quantile, and then moves both ends by a conformal margin, for which it keeps a quarter of the rows. Its region is one
# interval. Ours is a union of $K$, and its length counts any overlap once.

# %% tags=["hide-input"]
theirs = recorded("_intervals")
both = theirs.merge(
    recorded("_coverage", ""),
    on=["table", "rows", "seed", "asked"],
    suffixes=("_cqr", ""),
)
both["log"] = np.log(both.length / both.length_cqr)
lengths = both.groupby("table", sort=False)
shown = {
    "ours holds": lengths.covered.mean().map("{:.1%}".format),
    "CQR holds": lengths.covered_cqr.mean().map("{:.1%}".format),
    "length over CQR's": lengths.log.agg(ratio),
}
table(
    pd.DataFrame(shown),
    "Regions at 90%, on the same three splits. The first three tables have "
    "separate modes.",
)

# %% tags=["hide-input"]
bias = covered.groupby(["table", "asked"]).miss.mean().abs()
chapter.claim(
    "on every table the mean coverage is within 3 points.", bias.max() < 3
)
chapter.claim(
    "with separate modes, the regions are under half the length of CQR's.",
    all(
        positive(np.log(0.5) - lengths.get_group(one).log)
        for one in tables.MODES
    ),
)
held = 100 * ours.pivot_table("covered", "seed", "table")
lowest = held.mean().idxmin()
chapter.glue(
    within=100 * (misses <= 2).mean(),
    worst_miss=misses.max(),
    lowest_table=lowest,
    lowest=interval(held[lowest], 0),
)

# %% [markdown]
# On average the estimate is right or a little high, by up to 3 points where there is no noise at all. One fit is less sure: {glue:text}`within:.0f`% of the coverages are within 2 points, and the worst is {glue:text}`worst_miss:.1f` points off. Part of that is the sampling error of any
# 2,000 rows (exercise 1). The rest comes from estimating how much better the average of the networks is than each alone. On the ten tables whose costs we compared, three splits say less. The lowest coverage there, when 90% is asked, is {glue:text}`lowest` percent, on {glue:text}`lowest_table`. When you need a guarantee, give `calibrate` rows of its own.
#
# Where modes are separate, the balls skip the gaps that an interval must span. Elsewhere they are shorter only as far as the model is more exact. The wine ratings are whole numbers, which the predictions hit almost exactly, so there the
# length says little.
#
# ## Rows that are few or dependent
#
# The radii rest on held-out rows being like new ones. That fails when rows are few, since they also place the balls, and when each has near twins among the training rows. Here the target is one of five inputs plus
# noise. In a group, ten rows share most of both. In time order, both are autoregressions with a correlation of 0.98, and the new rows come later.

# %% tags=["hide-input"]
strained = recorded("_strained")
kinds = strained.groupby(["rows", "count"], sort=False)
shown = {
    "covered, %": kinds.covered.agg(
        lambda one: interval(100 * one, 0) if one.count() else "–"
    ),
    "message": kinds.message.agg(lambda one: ", ".join(one.unique())),
}
table(
    pd.DataFrame(shown),
    "Coverage when 90% is asked of two predictions, with 95% intervals over "
    "nine fits, and what the estimator said.",
)

# %% tags=["hide-input"]
silent = strained[strained.message == "silence"]
chapter.claim(
    "where the estimator is silent, the mean coverage is at least 85%.",
    silent.groupby(["rows", "count"]).covered.mean().min() >= 0.85,
)

# %% [markdown]
# **Rows in time order that carry no labels are covered far too seldom**, and the estimator warns of it. Labelled blocks mend that, and so does calibrating on later rows, to within its interval.
# A new group may score worse than all those that were fitted, so groups count as single rows do. That errs on the safe side, and more so when the rows of a group are only weakly alike.
#
# ## Exercises
#
# 1. Even an exact conformal method misses its rate on any one calibration set. With $n$ rows, its coverage follows a beta distribution. How often is it within 2 points of 80%, with 300 rows and with 2,000?
# 2. The estimator averages five networks. On the table fitted above, how does the cost change with two, each of which sees half of the rows?

# %% [markdown]
# **Solution 1.** The coverage is one order statistic of $n$ uniform draws, which is why its law is a beta distribution. Holding out 15% of 2,000 rows would miss too often, and so the estimator scores
# every row.

# %% Solution to exercise 1 tags=["hide-cell"]
from scipy import stats

for n in (300, 2000):
    rank = np.ceil(0.8 * (n + 1))
    law = stats.beta(rank, n + 1 - rank)
    print(f"{n} rows: {law.cdf(0.82) - law.cdf(0.78):.0%}")

# %% [markdown]
# **Solution 2.** Here it changes little, and the two together still see every row. One split is too noisy to tell, so repeat it over seeds before you believe a difference.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
halves = sl.SetRegressor(k=5, validation_fraction=0.5, random_state=seed)
print(f"five {cost:.4g}, two {-halves.fit(X, y).score(X_test, y_test):.4g}")

# %% [markdown]
# **Try next.** Fit another table:
#
# ```bash
# python3 run.py reproduce tables_study -p example digits
# ```
