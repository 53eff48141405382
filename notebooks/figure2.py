# %% [markdown]
# # Figure 2: energies trained end to end
#
# Likelihood training never sees the optimizer that will make the predictions, nor the cost that will
# judge them. What if all three are trained together?
#
# ## The randomized SPEN
#
# Draw a start uniformly from the unit square, and take $T = 10$ steps of gradient descent:
#
# $$
# y^{0} \sim U([0, 1]^2), \qquad y^{t} = y^{t-1} - \eta_t \nabla_y E_x(y^{t-1}).
# $$ (descent)
#
# The end point $M_\theta(x, y^0) = y^T$ is a differentiable function of $\theta$, which holds the
# energy's weights and the step sizes $\eta_t$. The distribution of the starts does not depend on
# $\theta$, so $K$ sampled starts give an unbiased gradient of the expected Oracle-K cost:
#
# $$
# \nabla_\theta\, \mathbb{E} \min_k \Delta\bigl(M_\theta(x, y^0_k), y^*\bigr)
# = \mathbb{E}\, \nabla_\theta \Delta\bigl(M_\theta(x, y^0_{k^*}), y^*\bigr).
# $$ (winner)
#
# Only the winner $k^*$ for a target gets a gradient, and it is pulled towards that target. With
# $K = 8$ the paper calls this **E2E-8**. It needs no sampler and no normaliser.
#
# Back-propagation through one step of {eq}`descent` multiplies by
#
# $$
# \frac{\partial y^{t}}{\partial y^{t-1}} = I - \eta_t \nabla_y^2 E_x(y^{t-1}),
# $$ (curvature)
#
# so the energy needs a second derivative. That of a ReLU network is zero almost everywhere, which
# is why the MLP {eq}`hyper` now uses softplus.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
k = 8
descent_steps = 10
steps = 2000
learning_rate = 0.02
columns = 4

# %% tags=["hide-cell"]
import torch

import spenlib as sl
from notebooks.support.chapter import Chapter
from spenlib import plots
from spenlib.experiments import clusters

chapter = Chapter("figure2", globals())

# %% tags=["nbval-ignore-output"]
generator = torch.Generator().manual_seed(seed)
x, y = (part.to(device) for part in clusters.MIXTURE.sample(generator=generator))
x_test, y_test = clusters.held_out("test", device)
energies = {
    "GMM": sl.GMMEnergy(5, 2, generator=generator),
    "MLP": sl.HyperEnergy(5, 2, hidden=32, generator=generator),
}
models, costs = {}, {}
for name, energy in energies.items():
    model = sl.RandomizedSPEN(energy, sl.UniformStarts(k, 2), sl.GradientDescent(descent_steps))
    models[name] = model.to(device)
    sl.train(
        model, (x, y), steps=steps, batch_size=32, learning_rate=learning_rate, generator=generator
    )
    costs[name] = sl.oracle_cost(model(x_test, generator=generator), y_test)
    print(f"{name}: Oracle-{k} cost {costs[name]:.4f}")

# %% mystnb={"figure": {"caption": "The paper's Figure 2: energies trained on the Oracle-K cost, on test inputs. Black lines are the optimizer's trajectories, and black dots its predictions.", "name": "figure-2"}, "image": {"alt": "Two rows of heat maps, GMM above and MLP below. Black paths run from scattered starts and end spread over the two clusters of red targets."}} tags=["hide-input"]
plots.energy_panels(
    models, x_test[:columns], y_test[:columns], trajectories=True, extent=(0, 1, 0, 1)
)

# %% tags=["hide-input"]
for name, model in models.items():
    path = model(x_test, generator=generator, trajectory=True)
    downhill = model.energy(x_test, path[-1]) < model.energy(x_test, path[0])
    to_mode = torch.cdist(path[-1], clusters.MIXTURE.means(x_test)).amin(-1)
    chapter.claim(f"{name} trajectories go downhill.", downhill.float().mean() > 0.95)
    near = (to_mode < 3 * clusters.MIXTURE.sigma).float().mean()
    chapter.claim(f"over 90% of {name} predictions end within 3σ of a mode.", near > 0.9)
chapter.claim("both cost less than predicting the two true modes.", max(costs.values()) < 0.006)

# %% [markdown]
# The trajectories do not meet at the bottom of a basin. Two predictions at one point are worth no
# more than one, so training chooses step sizes that stop the descents early, spread over each
# cluster. This energy is not a log density. It is a means of carrying uniform starts to good places.
#
# **Try next.** With `k = 1` the best answer is the mean again. With `descent_steps = 2`, which
# energy suffers more?
