# %% [markdown]
# # Large outputs, beside the rivals
#
# *This chapter needs a clone, where `python3 run.py reproduce large_study` runs it.*
#
# On the paper's small problem, a network with K heads does as well as a SPEN. Here the outputs have up to 729 entries. We ask whether an energy then earns its cost, first on puzzles, with the model of {doc}`rules`,
# and then on images. Every interval is a 95% interval over five seeds, and a seed draws the data of a puzzle as well as the weights.

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
study = False  # True runs every task, and tunes the images again
tune = False  # True tunes the puzzles again
folder = ""  # holds mnist/ and fashion-mnist/; by default they are downloaded

# %% Set-up tags=["hide-cell"]
import pandas as pd

from notebooks.support import halves, tuning
from notebooks.support import puzzle_study as ps
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.records import by_seed, interval, positive, summary
from spenlib.experiments.sweeps import grid

chapter = Chapter("large_study", globals())

# %% Tuning and running the puzzles tags=["hide-cell", "nbval-ignore-output"]
energies, networks = [ps.TIED, ps.UNTIED], [ps.NETWORK, ps.HEADS]
ablations = [ps.NO_RANKING, ps.NO_MIRROR]
rates, held = [0.003, 0.01, 0.03], {"seed": 100, "tuning": True}
both = [ps.UNSEEN, ps.SUDOKU]
candidates = [
    *grid(task=both, method=energies, learning_rate=rates, **held),
    *grid(task=ps.UNSEEN, method=ablations, learning_rate=rates, **held),
    *grid(task=both, method=networks, learning_rate=rates, **held),
]
tuned = tuning.tune(
    chapter,
    "puzzles",
    ps.trial,
    candidates if tune else [],
    ["task", "method"],
    ["learning_rate"],
    maximise=True,
)
for task in (ps.EIGHT, ps.TEN):
    tuned += [
        one | {"task": task}
        for one in tuned
        if one["task"] == ps.UNSEEN and one["method"] not in ablations
    ]
settings = [
    *tuned,
    *grid(
        task=["Seating", "Dominoes"], method=ps.DEFAULTS, learning_rate=0.01
    ),
    *grid(task=list(ps.TASKS), method=ps.EXACT, learning_rate=0.0),
]
if not study:
    settings = [
        one | {"inputs": 100}
        for one in settings
        if (one["task"], one["method"]) == (ps.EIGHT, ps.TIED)
    ]
# Untied weights learn no Sudoku, and a few slow searches are enough to show it.
settings = [
    one | {"inputs": 20}
    if (one["task"], one["method"]) == (ps.SUDOKU, ps.UNTIED)
    else one
    for one in settings
]
runs = [run for one in settings for run in grid(**one, seed=chapter.seeds)]
live = chapter.run("puzzles", ps.trial, runs)
graphs = grid(seed=chapter.seeds) if study else []
_ = chapter.run("colouring", ps.colouring_trial, graphs)


# %% [markdown]
# ## The methods
#
# Each method gives 20 answers to a puzzle.
#
# - **The energy** is `PairwiseEnergy` with `MirrorDescent`. It answers by `search` at its defaults, or by 20 plain descents.
# - **The autoregressive network** has two hidden layers of 256 units, and predicts each label from the clues and the labels before it. It answers with the 20 likeliest of a beam of 128, or with 20 samples.
# - **K heads** is a network of the same width with 20 outputs. It has no way to put them in order.
# - **The exact solver** is told the rules. It is a short backtracking search, in plain Python.
#
# All learn from the same examples. Each gets the best of the same three learning rates, chosen on the validation puzzles of another seed. The networks train for longer than the energy, and their answers are forced to keep the clues.
#
# **The energy is told more than the networks are.** Its form says that rules concern pairs. On queens its ties say that only the distances between two squares matter. On Sudoku they say that all digits are alike, so each pair of cells has one weight for equal digits and one for different ones.
# It is not told which squares attack, or what a row, a column or a box is. The rows marked *untied* have no ties at all. Every method is told that a label has one class.
#
# ## Queens
#
# We follow the task of GRAM {cite:p}`baek2026`, a recursive network with ten million weights. A puzzle keeps one to three queens of a solution, and 15% of the distinct puzzles are held out for testing. *Coverage* is the share of a puzzle's solutions that are among the 20 answers.
# We could not confirm how GRAM averages it. We draw 400 test puzzles in proportion to their number of solutions, which favours the hard ones. The record also has the mean over distinct puzzles, which is higher.

# %% tags=["hide-input"]
recorded = chapter.recorded("puzzles")
order = [
    (ps.TIED, ps.SEARCH),
    (ps.TIED, ps.PLAIN),
    (ps.UNTIED, ps.SEARCH),
    (ps.NETWORK, ps.BEAM),
    (ps.NETWORK, "20 samples"),
    (ps.HEADS, "20 heads"),
    (ps.EXACT, "backtracking"),
]


def of(task, value, method=ps.TIED, way=ps.SEARCH, test=None):
    rows = recorded.query(
        "task == @task and method == @method and way == @way"
    )
    return rows[(rows.test == test) | (test is None)].set_index("seed")[value]


def figures(rows, columns):
    """Tabulate each (task, value, test) of `columns` for each (method, way)."""
    cells = {
        ": ".join(row): {
            name: interval(of(task, value, *row, *test), 1)
            for name, (task, value, *test) in columns.items()
        }
        for row in rows
    }
    return pd.DataFrame(cells).T


standard = figures(
    order,
    {
        "8: first valid": (ps.EIGHT, "first"),
        "8: coverage": (ps.EIGHT, "coverage"),
        "10: first valid": (ps.TEN, "first"),
        "10: coverage": (ps.TEN, "coverage"),
    },
)
standard.loc["GRAM, published"] = "99.7", "90.3", "89.7", "57.5"
table(standard, "Percentages on boards of 8 and 10 queens.", "method")

# %% [markdown]
# The exact solver's coverage is the most that 20 answers can reach. The comparison with GRAM favours us twice: our ties build in knowledge, and our search looks at many more than 20 boards. The row of 20 descents is the one with equal numbers.
#
# That task has a weakness. Every solution of a test puzzle is also the answer to some training puzzle, so a lookup would be perfect. In the next table, 30% of the *solutions* occur in no training example.
# The last column is the share of those that appear among the answers to 800 test puzzles.

# %% tags=["hide-input"]
columns = {
    "first valid": (ps.UNSEEN, "first"),
    "share of the 20 valid": (ps.UNSEEN, "valid"),
    "coverage": (ps.UNSEEN, "coverage"),
    "unseen found": (ps.UNSEEN, "unseen"),
}
table(
    figures([*order[:2], (ps.TIED, ps.LONG), *order[2:]], columns),
    "Percentages on 10 queens, with 30% of the solutions never shown.",
    "method",
)

# %% [markdown]
# **This is where the energy wins.** Where every solution has been seen, the autoregressive network covers them as well as we do. Where some have not, it finds about a quarter of those, and K heads next to none. The tied energy finds nearly all that the exact solver does.
# The ties explain much of that lead, but not all: with none, the energy still finds over twice as many unseen solutions as the network.
#
# **Plain descents are the weak part.** The network's 20 samples are valid far more often than our 20 descents. The *long* descents take 200 equal steps on the same weights, with a step size and a decay chosen on validation puzzles, and they close over half of that gap.
# A list from a search has a low share of valid answers only because most puzzles have fewer than 20 solutions, as the exact solver's row shows.
#
# ## Sudoku
#
# Training sees 1,000 solved grids, each with random sets of clues. A test puzzle keeps random cells of a new grid, 60 puzzles a seed. Such a puzzle usually has several solutions, and any of them counts. These are easier than the puzzles of a newspaper with as few clues, which have just one.

# %% tags=["hide-input"]
sudoku = {
    f"{test}: {name}": (ps.SUDOKU, value, test)
    for test in ("36 clues", "25 clues")
    for name, value in [("first valid, %", "first"), ("solutions", "distinct")]
}
table(
    figures(order, sudoku),
    "Sudoku: how often the first answer is valid, and the number of distinct solutions "
    "among 20 answers. The untied energy has 20 puzzles a seed.",
    "method",
)

# %% [markdown]
# The tied energy learns the rules of Sudoku in under half a minute. With 25 clues no descent ends in a solution, so the annealing does all the finding. **With no ties the energy solves nothing**, and neither do the two networks. That says only that these small models cannot learn
# the game from 1,000 grids in under a minute. Large networks with far more data can.
#
# ## Graphs larger than those trained on
#
# The energy of nine weights from {doc}`rules` trains on graphs of 8 nodes, and then colours 40 graphs of 100 nodes a seed. Each has a hidden colouring, so a solution exists. The two networks have outputs of a fixed size, and cannot be asked.

# %% tags=["hide-input"]
colouring = chapter.recorded("colouring")
table(
    summary(colouring, "first", "way", "degree", 1).add_prefix("mean degree "),
    "The percentage of graphs of 100 nodes whose first answer has no clash.",
    "method",
)

# %% The figures quoted below tags=["hide-cell"]
spent = colouring.groupby("way").milliseconds.mean()
chapter.glue(graph_ms=spent[ps.SEARCH], exact_ms=spent[ps.EXACT])

# %% [markdown]
# The middle density is the hardest of the three. A search takes {glue:text}`graph_ms:.0f` ms a graph on average, and the exact solver, with restarts, {glue:text}`exact_ms:.0f` ms.
#
# ## Two puzzles that nothing was tuned on
#
# The library's defaults were chosen on the three tasks above. These two use them all, with no ties. In *seating*, twelve guests take seats at a round table, and a random third of the pairs must not be neighbours. In *dominoes*, the 72 entries are binary labels in a `Box`,
# one for each way that a black square of a 6 × 6 board can join a neighbour. There the model is not even told that a square joins exactly one.

# %% tags=["hide-input"]
fresh = {
    f"{task}: {name}": (task, value)
    for task in ("Seating", "Dominoes")
    for name, value in [("first valid, %", "first"), ("solutions", "distinct")]
}
table(
    figures(
        [(ps.DEFAULTS, ps.SEARCH), (ps.DEFAULTS, ps.PLAIN), order[-1]], fresh
    ),
    "The first answer, and the number of distinct solutions among 20, on 100 puzzles a seed.",
    "method",
)

# %% [markdown]
# The defaults carry over. With no ties the weights are noisier, so a few near misses come before solutions.
#
# ## What each part earns
#
# We take away one part at a time, on the 10 queens with unseen solutions. A list is *in order* if no near miss comes before a solution.

# %% tags=["hide-input"]
parts = {
    "all parts": (ps.TIED, ps.SEARCH),
    "no ranking term": (ps.NO_RANKING, ps.SEARCH),
    "gradient descent for mirror descent": (ps.NO_MIRROR, ps.SEARCH),
    "no annealing": (ps.TIED, ps.NO_ANNEALING),
}
shown = {"first valid": "first", "in order": "ordered", "coverage": "coverage"}
ablation = figures(
    parts.values(), {k: (ps.UNSEEN, v) for k, v in shown.items()}
)
ablation["plain descents valid"] = [
    interval(of(ps.UNSEEN, "valid", method, ps.PLAIN), 1)
    for method, _ in parts.values()
]
table(
    ablation.set_axis(parts),
    "Percentages for the search with one part taken away.",
    "model",
)

# %% [markdown]
# - **The ranking term** puts the list in order. The first answer and the coverage hardly need it.
# - **Mirror descent** raises the share of valid descents. With gradient descent the search usually recovers, but it was far worse on one seed, which is why those intervals are wide.
# - **Annealing** adds about five points of coverage here. On Sudoku with 25 clues and on the denser graphs it is the difference between failing and solving.
#
# ## The work
#
# A default search takes about 250 gradients or energies for each of its 128 starts, and each reads one row of the D × D matrix for each label. That is some 130 times as many as 20 descents take.

# %% tags=["hide-input"]
work = {
    ": ".join(row): {
        f"{task}: {name}": f"{of(task, value, *row).mean():,.{digits}f}"
        for task in (ps.TEN, ps.SUDOKU)
        for name, value, digits in [
            ("weights", "weights", 0),
            ("training, s", "train_seconds", 0),
            ("a puzzle, ms", "milliseconds", 1),
        ]
    }
    for row in order
}
table(
    pd.DataFrame(work).T,
    "The size of each model, and its CPU time on one core.",
    "method",
)

# %% [markdown]
# The search takes six to nine times as long as the network's beam, and over fifty times as long as the exact solver. **If you know the rules, use a solver.** The energy is for rules that you have only seen obeyed.
#
# ## Completing images
#
# Now the outputs are continuous. The input is the upper half of an image, and the answers are K = 8 lower halves of 392 pixels each. The paper's model fails here, for two reasons. Starts that are uniform in a box of 392 axes lie far from every image.
# And an energy with 32 hidden units can push along only 32 directions, so it cannot remove the noise in the others.
#
# With over 16 axes, the library therefore does two things by default. It draws the starts along the eight leading principal axes of the targets. And it adds to the energy a *local term* $\tfrac12 \lVert y - \mu(x) \rVert^2$, where $\mu$ is a small network.
# That term pulls every axis toward one guess, and the rest of the energy is free to shape the differences between the answers.
#
# ```{figure} ../book/results/halves.png
# :alt: Six rows of images, three digits and three garments. In each row the upper halves are the same, and the eight lower halves differ in slant, shape and shade.
#
# The first three test images of each set, and the eight completions by the README's SPEN at its defaults. A frame marks the closest.
# ```
#
# For the tuned rows, each method trains for between one and two minutes on one core, and tries four settings on each set's validation images. On MNIST these are two widths and two learning rates.
# On Fashion-MNIST they are two rates, with two widths for the heads and with 5 or 10 steps of descent for the SPEN. We drew up that second round after seeing the test costs of MNIST's settings there, which the table also shows.
#
# The SPEN can be given 64 starts after it has been trained with 8. The row with no local term or axes is the paper's model: an `MLPEnergy` with starts in the unit box.

# %% Tuning and running the images tags=["hide-cell", "nbval-ignore-output"]
# Each width has the number of steps that takes one to two minutes.
sizes = {
    halves.SPEN: {16: 1900, 32: 1100},
    halves.HEADS: {256: 5000, 512: 2600},
}
shared = {"folder": folder, "batch_size": 128}
candidates = [
    candidate
    for method, budget in sizes.items()
    for width, steps in budget.items()
    for candidate in grid(
        images="MNIST",
        method=method,
        width=width,
        steps=steps,
        learning_rate=[0.003, 0.01],
        **shared,
        **held,
    )
]
tuned = tuning.tune(
    chapter,
    "halves",
    halves.trial,
    candidates if study else [],
    ["method"],
    ["width", "steps", "learning_rate"],
)
images = ["MNIST", "Fashion-MNIST"]
runs = [
    run
    for one in tuned
    for run in grid(images=images, **one, **shared, seed=chapter.seeds)
]
usual = {
    "steps": 1000,
    "batch_size": 64,
    "learning_rate": 0.01,
    "folder": folder,
}
for method, width in [(halves.SPEN, 32), (halves.HEADS, 64), (halves.BOX, 32)]:
    runs += grid(
        images="MNIST", method=method, width=width, **usual, seed=chapter.seeds
    )
_ = chapter.run("halves", halves.trial, runs if study else [])
if study and chapter.output:
    halves.draw(chapter.output / "halves.png", folder)

# %% Tuning and running Fashion-MNIST by itself tags=["hide-cell", "nbval-ignore-output"]
knobs = ["width", "descent", "steps", "learning_rate"]
shared |= {"images": "Fashion-MNIST"}
candidates = [
    candidate
    for method, *choice in [
        (halves.SPEN, 16, 10, 1900, [0.005, 0.01]),
        (halves.SPEN, 16, 5, 2700, [0.005, 0.01]),
        (halves.HEADS, 256, 0, 6800, [0.0015, 0.003]),
        (halves.HEADS, 128, 0, 11000, [0.0015, 0.003]),
    ]
    for candidate in grid(
        method=method,
        **dict(zip(knobs, choice, strict=True)),
        **shared,
        **held,
    )
]
tuned = tuning.tune(
    chapter,
    "halves_fashion",
    halves.trial,
    candidates if study else [],
    ["method"],
    knobs,
)
runs = [
    run for one in tuned for run in grid(**one, **shared, seed=chapter.seeds)
]
_ = chapter.run("halves_fashion", halves.trial, runs if study else [])

# %% tags=["hide-input"]
completed = chapter.recorded("halves")
kinds = (completed.batch_size == 64).map(
    {True: ", defaults", False: ", tuned"}
)
kinds[completed.images != "MNIST"] = ", as tuned on MNIST"
completed = pd.concat(
    [
        completed.assign(model=completed.method + kinds),
        chapter.recorded("halves_fashion").assign(
            model=lambda rows: rows.method + ", tuned"
        ),
    ]
)
wider = completed.dropna(subset="cost_64")
rows = pd.concat(
    [
        completed.assign(
            model="the mean image", cost=completed.mean_image
        ).drop_duplicates(["images", "seed"]),
        completed,
        wider.assign(model=wider.model + ", 64 starts", cost=wider.cost_64),
    ]
)
table(
    summary(rows, "cost", "model", "images"),
    "The squared distance from the true lower half to the closest answer, on the 10,000 test images.",
)

# %% The figures quoted below tags=["hide-cell"]
costs = by_seed(rows, "cost", ["images", "model"])
eight, many = (
    {
        name: 100 * (costs[name, model] / costs[name, "K heads, tuned"] - 1)
        for name in images
    }
    for model in ("SPEN, tuned", "SPEN, tuned, 64 starts")
)
times = completed.groupby("model")[["train_seconds", "milliseconds"]].mean()
chapter.glue(
    mnist_8=interval(eight["MNIST"], 1),
    fashion_8=interval(eight["Fashion-MNIST"], 1),
    mnist_64=interval(-many["MNIST"], 1),
    fashion_64=interval(-many["Fashion-MNIST"], 1),
    worst=costs["Fashion-MNIST", "SPEN, as tuned on MNIST"].max(),
    others=costs["Fashion-MNIST", "SPEN, as tuned on MNIST"]
    .nsmallest(4)
    .mean(),
    spen_seconds=times.train_seconds["SPEN, tuned"],
    heads_seconds=times.train_seconds["K heads, tuned"],
    slower=times.milliseconds["SPEN, tuned"]
    / times.milliseconds["K heads, tuned"],
)

# %% [markdown]
# **At K = 8 the tuned heads are still better, on every seed.** The tuned SPEN costs {glue:text}`mnist_8` percent more than they do on MNIST, and {glue:text}`fashion_8` percent more on Fashion-MNIST.
# It trained for {glue:text}`spen_seconds:.0f` s against their {glue:text}`heads_seconds:.0f` s, and it takes {glue:text}`slower:.0f` times as long to answer. At the defaults the SPEN is ahead, but its steps take about ten times as long.
#
# **Training through a descent can also break down.** With MNIST's settings, one seed on Fashion-MNIST ends at a cost of {glue:text}`worst:.1f`, where the other four average {glue:text}`others:.1f`. Past the middle of that run, its gradient grows a hundredfold within a few updates, and its loss never recovers.
# That gradient is a product with one factor for each step of descent. A factor magnifies errors where the step size times the energy's curvature is over 2, and training sharpens the energy until many steps are past that limit.
# So watch the loss for such a jump, and pass `validation` to `train`, which then keeps the best weights.
#
# What the SPEN offers is that K is not fixed. With 64 starts and no more training, it costs {glue:text}`mnist_64` percent less than the eight heads on MNIST, and {glue:text}`fashion_64` percent less on Fashion-MNIST.
# Neither is a comparison at equal K, since a network could be trained anew with 64 heads.

# %% tags=["hide-input"]
chapter.agrees(
    live, "puzzles", ["task", "method", "way"], "coverage", margin=10
)
tied, network = of(ps.UNSEEN, "unseen"), of(ps.UNSEEN, "unseen", *order[3])
chapter.claim(
    "on both boards the search beats GRAM's published figures.",
    all(
        positive(of(task, "first") - first)
        and positive(of(task, "coverage") - coverage)
        for task, first, coverage in [
            (ps.EIGHT, 99.7, 90.3),
            (ps.TEN, 89.7, 57.5),
        ]
    ),
)
chapter.claim(
    "on 10 queens it is within a point of the most that 20 answers can cover.",
    positive(1 + of(ps.TEN, "coverage") - of(ps.TEN, "most")),
)
chapter.claim(
    "it finds over 90% of the unseen solutions.", positive(tied - 90)
)
chapter.claim(
    "with no ties it finds over twice as many as the autoregressive network.",
    positive(of(ps.UNSEEN, "unseen", ps.UNTIED) - 2 * network),
)
chapter.claim(
    "that network's samples are valid more often than plain descents.",
    positive(
        of(ps.UNSEEN, "valid", *order[4]) - of(ps.UNSEEN, "valid", *order[1])
    ),
)
chapter.claim(
    "on Sudoku over 98% of first answers are valid, with 36 clues or 25.",
    all(
        positive(of(ps.SUDOKU, "first", test=f"{n} clues") - 98)
        for n in (36, 25)
    ),
)
chapter.claim(
    "ranking orders the list, mirror steps mend descents, and annealing adds coverage.",
    all(
        positive(
            of(ps.UNSEEN, value, ps.TIED, ours) - of(ps.UNSEEN, value, *other)
        )
        for value, ours, other in [
            ("ordered", ps.SEARCH, (ps.NO_RANKING, ps.SEARCH)),
            ("valid", ps.PLAIN, (ps.NO_MIRROR, ps.PLAIN)),
            ("coverage", ps.SEARCH, (ps.TIED, ps.NO_ANNEALING)),
        ]
    ),
)
searched = colouring[colouring.way == ps.SEARCH].groupby("degree")["first"]
chapter.claim(
    "a rule learned on 8 nodes colours over 90% of the graphs of 100, at each degree.",
    all(positive(one - 90) for _, one in searched),
)
chapter.claim(
    "on images, with 8 answers, the SPEN is behind tuned heads on every seed.",
    all((one > 0).all() for one in eight.values()),
)
chapter.claim(
    "on average it is within 10% of their cost.",
    all(one.mean() < 10 for one in eight.values()),
)
chapter.claim(
    "with 64 starts it is ahead on both sets.",
    all(positive(-one) for one in many.values()),
)
chapter.claim("no head is left that never wins.", completed.dead.max() == 0)

# %% [markdown]
# ## Exercises
#
# 1. Both rows of coverage for 10 queens are in the record: by pair of puzzle and solution, and by distinct puzzle. Which is higher for the exact solver, and why?
# 2. On scikit-learn's digits a lower half has only 32 pixels. Is that already enough for the paper's model to fall behind?

# %% [markdown]
# **Solution 1.** The mean over distinct puzzles is higher. Most puzzles have two or three queens and few solutions, which all fit in 20 answers. Weighting by solutions gives more say to the few puzzles with one queen, which have dozens.

# %% Solution to exercise 1 tags=["hide-cell"]
for value in ("coverage", "coverage_by_input"):
    print(value, interval(of(ps.TEN, value, *order[-1]), 1))

# %% [markdown]
# **Solution 2.** Yes. The energy has as many hidden units as there are axes, but all of them must then work to remove the noise of the starts.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
for method in (halves.BOX, halves.SPEN):
    row = halves.trial(
        "digits", method, 32, 300, 32, 0.01, seed, device=device
    )
    print(f"{method}: {row['cost']:.2f}")

# %% [markdown]
# **Try next.** Run every task for one seed. That takes about half an hour, and downloads the images:
#
# ```bash
# python3 run.py reproduce large_study -p study true
# ```
