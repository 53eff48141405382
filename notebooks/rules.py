# %% [markdown]
# # Learning a rule from examples
#
# *This chapter runs as downloaded, with spenlib and its `plot` extra ({doc}`getting_started`).*
#
# Put one queen on a chessboard, and ask for seven more so that no queen attacks another. There are up to 18 ways to do it, among two million ways to put a queen in each free row. Now suppose that nobody tells us how a queen moves. We see only
# some finished boards. Can we list the right answers, including those that we have never seen?
#
# A network with K heads cannot, because it learns answers. An energy can learn the *rule* that makes an answer right, and then we can search for whatever obeys it.

# %% tags=["parameters"]
seed = 0
device = "cpu"
n = 8  # the side of the board, from 5 to 10
steps = 600  # of training
unseen_share = 0.3  # of the solutions, which training never shows

# %%
import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.nn.functional import one_hot, pad

import spenlib as sl

plt.style.use("spenlib.book")
torch.manual_seed(seed)


def claim(text, holds):
    print(f"{'Holds' if holds else 'Does not hold'}: {text}")


# %% [markdown]
# ## The data
#
# Each row of the board is a *label*, and its *class* is the column of its queen. We write a board as $n$ one-hot vectors, one after another, so an answer $y$ has $D = n^2$ entries. A puzzle $x$ has the same form, with zeros in the rows that are left open.
#
# We use the true rules only to make the data and to judge. We set some solutions aside for good, and make each training puzzle by keeping one to three queens of one of the others.

# %%
boards = [[]]
for row in range(n):
    boards = [
        [*board, column]
        for board in boards
        for column in range(n)
        if all(
            abs(column - c) not in (0, row - r) for r, c in enumerate(board)
        )
    ]
solutions = one_hot(torch.tensor(boards)).flatten(1).float().to(device)
solutions = solutions[torch.randperm(len(solutions))]
unseen, seen = solutions.tensor_split([round(unseen_share * len(solutions))])


def puzzles(answers, count):
    """Return puzzles (count, D), and the answer that each was made from."""
    y = answers[torch.randint(len(answers), (count,))]
    kept = torch.rand(count, n).argsort(1) < torch.randint(1, 4, (count, 1))
    return y * kept.repeat_interleave(n, 1).to(y), y


def valid(x, y):
    """Say whether each board (B, K, D) is a solution that keeps the clues."""
    return (y @ solutions.T == n).any(-1) & (y >= x[:, None]).all(-1)


x, y = puzzles(seen, 10_000)
x_test, _ = puzzles(solutions, 100)
print(f"{len(seen)} solutions are shown, and {len(unseen)} are not")

# %% [markdown]
# ## An energy that can hold a rule
#
# Most rules of puzzles say that two things cannot both be so. So we give the energy one weight for each *pair* of squares, which is paid when both hold a queen, and a reward for keeping the clues:
#
# $$
# E_x(y) = -a\, x^\top y + \tfrac12\, y^\top W y.
# $$ (pairwise)
#
# Its slope in $y$ is $W y - a x$. The matrix $W$ begins at zero, so the model knows no rule. We do tell it one thing: that the board is alike everywhere. Pairs of squares that are the same number of rows and columns apart share a weight. We say that they are *tied*.
# That leaves $n^2$ weights in place of $n^4 / 2$, and what is learned in one corner holds in all. Which distances are forbidden is still to be learned.

# %%
square = torch.arange(n * n, device=device)
rows_apart = (square[:, None] // n - square // n).abs()
columns_apart = (square[:, None] % n - square % n).abs()
ties = n * rows_apart + columns_apart  # (D, D)


def energy(W, a, x, y):
    return (y * (y @ W / 2 - a * x[:, None])).sum(-1)


# %% [markdown]
# ## A descent that can change its mind
#
# To descend, we let each row hold probabilities, $y = \text{softmax}(z)$, and start from random logits $z$. Gradient descent on $z$ would multiply the energy's slope by the softmax's, which is nearly zero once a row has made up its mind.
# A wrong queen would then stay where it is. *Mirror descent* leaves that factor out, and moves the logits by the slope in $y$ itself:
#
# $$
# z_t = \beta_t z_{t-1} - \eta_t \nabla_y E(y_{t-1}).
# $$ (mirror)
#
# Read it as a vote. Each square collects the objections of the other rows' queens, and with $\beta_t < 1$ old objections fade. We learn both numbers for each of 12 steps.


# %%
def softmax(z):
    return z.unflatten(-1, (n, n)).softmax(-1).flatten(-2)


def rounded(y):
    return one_hot(y.unflatten(-1, (n, n)).argmax(-1), n).flatten(-2).float()


def descend(W, a, betas, etas, x, start):
    z = start.log()
    for beta, eta in zip(betas, etas, strict=True):
        z = beta * z - eta * (softmax(z) @ W - a * x[:, None])
    return softmax(z)


# %% [markdown]
# ## Teaching the energy to rank
#
# The Oracle-K cost of {doc}`figure2` asks that one of K descents end near the target. It says nothing about how high the *other* ends lie, and later we shall sort answers by their energy. So we add a second term. Round the ends, call those that differ from the target $y^*$ wrong,
# and ask the energy to pick the target out from among them:
#
# $$
# L_\text{rank} = \log\Big(1 + \sum_{\text{wrong } \hat y} e^{E(y^*) - E(\hat y)}\Big).
# $$ (ranking)
#
# This is the cross-entropy with $-E$ as the logits. Some of the "wrong" ends are other solutions of the same puzzle. That does little harm. A solution that we show is the target on another day, so its two pushes cancel, and one that we never show
# shares its tied weights with those that we do. Only a weight that breaks a rule is always pushed up. We count the term once for each of our eight descents, as the library does.


# %%
def loss(W, a, betas, etas, x, y, start):
    ends, y = descend(W, a, betas, etas, x, start), y[:, None]
    oracle = (ends - y).square().sum(-1).amin(1).mean()
    answers = rounded(ends)
    excess = energy(W, a, x, y) - energy(W, a, x, answers)
    excess = excess.where((answers != y).any(-1), -torch.inf)
    return oracle + 8 * pad(excess, (1, 0)).logsumexp(1).mean()


# %% [markdown]
# That is all of training. In the library the three parts are `PairwiseEnergy`, `MirrorDescent` and the domain `Simplex`, and the loss gains its second term by itself. We train that model, and check our short version against it.

# %% tags=["nbval-ignore-output"]
model = sl.RandomizedSPEN(
    sl.PairwiseEnergy(n * n, ties),
    sl.UniformStarts(k=8, dim=n * n),
    sl.MirrorDescent(),
    domain=sl.Simplex(classes=n),
).to(device)
_ = sl.train(model, (x, y), steps=steps, batch_size=32, progress=False)

W, a = (
    model.energy.matrix().detach(),
    model.energy.log_input_weight.exp().item(),
)
betas = model.optimizer.log_decays.exp().detach()
etas = model.optimizer.log_step_sizes.exp().detach()

generator = torch.Generator().manual_seed(seed)
# The library lifts tiny starts, so that no logit begins near minus infinity.
start = model.starts(x[:200], generator=generator).clamp(min=0.01)
by_hand = loss(W, a, betas, etas, x[:200], y[:200], start)
generator.manual_seed(seed)
from_library = model.train().loss(x[:200], y[:200], generator=generator)
model.eval()
print(f"loss by hand {by_hand:.3f}, and from the library {from_library:.3f}")

# %% [markdown]
# ## What it learned
#
# One row of $W$ says what a queen on one square costs every other square.

# %% mystnb={"figure": {"caption": "The learned weights between one queen, marked with a dot, and each other square. Red squares are those that the energy avoids."}, "image": {"alt": "Two chessboards. On each, the column and both diagonals through a marked square are red, and the other squares are pale blue."}} tags=["hide-input"]
figure, panels = plt.subplots(1, 2, figsize=(5.5, 2.5))
limit = W.abs().max()
for panel, (row, column) in zip(
    panels, [(n // 2, n // 2 - 1), (1, 1)], strict=True
):
    weights = W[n * row + column].view(n, n).cpu()
    image = panel.imshow(weights, cmap="RdBu_r", vmin=-limit, vmax=limit)
    panel.plot(column, row, "ko")
    panel.set(xticks=[], yticks=[])
    panel.spines[:].set_visible(True)
figure.colorbar(image, label="weight")
plt.show()

# %% [markdown]
# **The queen's lines of attack are there, though no example ever showed an attack.** They are what the examples never contain. The queen's own row needs no rule, because the domain already allows it only one queen.
# The weights within a row change no ranking of finished boards. Training uses them to steer the descent.
#
# Here is one descent, from random logits to a board.

# %%
puzzle = x_test[(x_test.sum(1) == 1).nonzero()[0]]  # (1, D), with one queen
start = torch.rand(1, 64, n * n, device=device)
path = model(puzzle, start=start, trajectory=True)  # (13, 1, 64, D)
lucky = valid(puzzle, rounded(path[-1])).float().argmax()


# %% mystnb={"figure": {"caption": "One descent that ends well. Darker squares have a higher probability, and the ring marks the clue."}, "image": {"alt": "Eight chessboards in order. The first is a grey noise. Then the clue turns black, and the other rows sharpen until each holds one black square."}} tags=["hide-input"]
def draw(boards, titles, colours=None):
    rows = -(-len(boards) // 4)
    _, panels = plt.subplots(rows, 4, figsize=(5.5, 1.55 * rows))
    for panel in panels.flat:
        panel.set_axis_off()
    for index, (panel, board) in enumerate(
        zip(panels.flat, boards, strict=False)
    ):
        panel.set_axis_on()
        panel.imshow(board.view(n, n).cpu(), cmap="gray_r", vmin=0, vmax=1)
        row, column = divmod(int(puzzle.argmax()), n)
        panel.plot(column, row, "o", color="C1", fillstyle="none", mew=2)
        panel.set(xticks=[], yticks=[], title=titles[index])
        colour = colours[index] if colours else "0.6"
        panel.spines[:].set(visible=True, color=colour, linewidth=1.5)
    plt.show()


shown = [0, 1, 2, 3, 5, 7, 9, 12]
draw(path[shown, 0, lucky], [f"step {step}" for step in shown])

# %% [markdown]
# ## Searching the energy
#
# Many descents end less well, with two queens that attack each other and no single move that mends it. But the weights are right even where the descent fails, and they can tell us which ends are good. So we *search*: descend from many starts, round the ends, let each wander on the same energy, and keep the lowest boards that we meet.
#
# The wandering is *simulated annealing*. Take one row, work out the energy with its queen on each square, and draw a square with probability proportional to $e^{-E/T}$. At a high temperature $T$ a walker often moves uphill, and so it can leave a dead end. As $T$ falls, it settles.


# %%
def anneal(x, y, temperatures):
    y, choices = y.clone(), torch.eye(n, device=device)
    for step, temperature in enumerate(temperatures):
        row = slice(step % n * n, (step % n + 1) * n)
        options = y[:, :, None].repeat(1, 1, n, 1)  # (B, K, n, D)
        options[..., row] = choices
        energies = energy(W, a, x, options.flatten(1, 2)).view(*y.shape[:2], n)
        chances = torch.distributions.Categorical(
            logits=-energies / temperature
        )
        y[..., row] = choices[chances.sample()]
    return y


# %% tags=["nbval-ignore-output"]
ends = rounded(model(x_test))
walked = anneal(x_test, ends, torch.linspace(0.5, 0.05, 400))
descended, annealed = (
    valid(x_test, one).float().mean() for one in (ends, walked)
)
print(
    f"valid: {descended:.0%} of the descents, {annealed:.0%} after annealing"
)

# %% [markdown]
# The method `search` does this with three refinements.
#
# - It reads all the conditional energies from one gradient, and redraws many labels at once. A walker whose labels get in each other's way takes the move back and redraws fewer.
# - It takes its temperatures from the gaps between each label's two best classes, so the energy may have any scale.
# - It keeps the k lowest distinct boards of all that its walkers show it, and at the end it tries their nearest neighbours too.

# %% tags=["nbval-ignore-output"]
found, energies = model.search(
    x_test, k=20, progress=False
)  # (B, 20, D), (B, 20)

right = valid(x_test, found)
possible = (solutions >= x_test[:, None]).all(-1)  # (B, solutions)
listed = (found @ solutions.T == n).any(1) & possible
new = slice(len(unseen))
coverage = listed.sum() / possible.sum(1).clamp(max=20).sum()
discovered = listed[:, new].any(0).sum() / possible[:, new].any(0).sum()
print(
    f"the first answer is valid for {right[:, 0].float().mean():.0%} of puzzles"
)
print(f"it lists {coverage:.0%} of the solutions that fit in 20 answers")
print(
    f"it finds {discovered:.0%} of the unseen solutions that fit some puzzle"
)

# %% mystnb={"figure": {"caption": "The twelve answers of lowest energy for one clue, with their energies. A star marks a solution that training never showed, and a cross a near miss."}, "image": {"alt": "Twelve different chessboards that all keep one ringed queen, each under its energy. The solutions come first, and a star marks any that is new."}} tags=["hide-input"]
answers, levels = model.search(puzzle, 12, progress=False)
good, novel = valid(puzzle, answers)[0], (answers[0] @ unseen.T == n).any(1)
stars = [
    " ★" * bool(b) if a else " ✗" for a, b in zip(good, novel, strict=True)
]
draw(
    answers[0],
    [
        f"{level:.2f}{star}"
        for level, star in zip(levels[0], stars, strict=True)
    ],
    ["C2" if one else "C3" for one in good],
)

# %% [markdown]
# ## Which answers are right?
#
# We asked for 20 answers, and most puzzles have fewer solutions, so the rest are near misses. On a problem of your own you may have no judge. The energies can stand in for one. Every solution breaks no rule, so all lie at about the same height, and a near miss lies higher by the price of a rule.

# %% mystnb={"figure": {"caption": "The energy of every answer for the test puzzles, above that of the first answer for its puzzle."}, "image": {"alt": "A histogram with two separate groups. The solutions lie near zero, and the near misses begin after a gap."}} tags=["hide-input"]
excess = (energies - energies[:, :1]).cpu()
groups = [
    excess[one & excess.isfinite()] for one in (right.cpu(), ~right.cpu())
]
figure, axes = plt.subplots(figsize=(5.5, 2.3))
axes.hist(groups, 60, stacked=True, color=["C2", "C3"])
axes.legend(["solutions", "near misses"])
axes.set(xlabel="energy above the first answer", ylabel="answers")
plt.show()

# %% [markdown]
# So we need only a place to cut, and known answers give one. For some training puzzles, see how far the target lies above the first answer of a search. Keep every answer that lies no further above than that.

# %% tags=["nbval-ignore-output"]
lowest = model.search(x[:100], 1, progress=False)[1]
margin = (model.energy(x[:100], y[:100, None]) - lowest).max()
kept = energies <= energies[:, :1] + margin
precision, recall = right[kept].float().mean(), kept[right].float().mean()
print(f"{precision:.1%} of the kept answers are valid")
print(f"{recall:.1%} of the valid answers are kept")

# %% [markdown]
# This assumes that the first answer is right. If a puzzle has no solution, or the search finds none, it keeps the best near misses. Two keywords buy more effort: `starts` finds more answers, and `steps` solves harder puzzles.
#
# ## Your own energy, on larger inputs
#
# `search` takes any energy that has a finite gradient at the corners. Here the task is to give the nodes of a graph three colours so that neighbours differ, and the input is the graph's adjacency matrix. The energy has nine weights, one for each pair of colours at the ends of an edge.
# Nothing in it depends on the number of nodes. So we train on graphs of 8 nodes, with one colouring each, and search on graphs of 100. The keyword `dim` gives the new size of an output.


# %% tags=["nbval-ignore-output"]
class Colouring(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3, 3))

    def forward(self, graph, y):
        colours = y.unflatten(-1, (-1, 3)).mT  # (B, K, 3, nodes)
        around = (colours.flatten(1, 2) @ graph).view_as(colours)
        return (colours @ around.mT * self.weight).sum((-1, -2)) / 2


def graphs(count, nodes, degree):
    """Colour the nodes at random, and then join some that differ."""
    colours = torch.randint(3, (count, nodes), device=device)
    draws = torch.rand(count, nodes, nodes, device=device)
    edges = (draws < 1.5 * degree / (nodes - 1)).triu(1)
    edges &= colours[:, None] != colours[..., None]
    return (edges | edges.mT).float(), one_hot(colours, 3).flatten(1).float()


painter = sl.RandomizedSPEN(
    Colouring(),
    sl.UniformStarts(8, 24),
    sl.MirrorDescent(),
    domain=sl.Simplex(3),
).to(device)
sl.train(painter, graphs(1000, 8, 3), steps=200, batch_size=32, progress=False)

large, _ = graphs(8, 100, 4)
colours = painter.search(large, 1, dim=300, progress=False)[0].view(-1, 100, 3)
solved = (large @ colours * colours).sum((1, 2)) == 0
print(f"{solved.sum()} of {len(large)} graphs are coloured with no clash")

# %% tags=["hide-input"]
attacks = (columns_apart == 0) | (columns_apart == rows_apart)
claim(
    "the library's loss is the short version's.",
    torch.isclose(by_hand, from_library, rtol=0.01),
)
claim(
    "between rows, the weights' correlation with a queen's attacks is over 0.9.",
    torch.stack([W, attacks])[:, rows_apart > 0].corrcoef()[0, 1] > 0.9,
)
claim("annealing mends descents.", annealed > descended)
claim("the first answer is always valid.", right[:, 0].all())
claim("the search lists over 95% of the solutions.", coverage > 0.95)
claim("it finds over 90% of those that it was never shown.", discovered > 0.9)
claim("the energies tell right from wrong.", precision > 0.95 and recall > 0.8)
claim(
    "a rule learned on 8 nodes colours most graphs of 100.", solved.sum() >= 6
)

# %% [markdown]
# {doc}`large_study` takes the same model to 10 queens and to Sudoku, sets it beside its rivals, and shows what each part earns. It also covers large outputs that are continuous.
#
# ## Exercises
#
# 1. Train the same model with no ties. Predict first: which will suffer more, the first answer or the unseen solutions?
# 2. No training puzzle was an empty board. Ask for 200 answers to one. How many of all the solutions come back, with 16 starts and with 256?

# %% [markdown]
# **Solution 1.** The unseen solutions suffer. An untied weight learns that a pair is allowed only by seeing that very pair, so a harmless pair that occurs in no training board looks like an attack. The first answer suffers less: it fails mostly on puzzles that only unseen solutions fit.

# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
untied = sl.RandomizedSPEN(
    sl.PairwiseEnergy(n * n),
    model.starts,
    sl.MirrorDescent(),
    domain=model.domain,
).to(device)
sl.train(untied, (x, y), steps=steps, batch_size=32, progress=False)
others = untied.search(x_test, 20, progress=False)[0]
met = ((others @ solutions.T == n).any(1) & possible).any(0)
print(f"first answer valid: {valid(x_test, others)[:, 0].float().mean():.0%}")
print(f"unseen solutions found: {met[new].sum()} of {len(unseen)}")

# %% [markdown]
# **Solution 2.** With no clues the energy is the rules alone, so the solutions are among its lowest boards. A walker meets only a few, so more starts find more.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
empty = torch.zeros(1, n * n, device=device)
for starts in (16, 256):
    answers, _ = model.search(empty, 200, starts=starts, progress=False)
    print(
        f"{starts} starts: {valid(empty, answers).sum()} of {len(solutions)}"
    )

# %% [markdown]
# **Try next.** Hide most of the solutions, on a larger board. Change the parameters at the top or, in a clone, run:
#
# ```bash
# python3 run.py reproduce rules -p n 10 -p unseen_share 0.9
# ```
