"""The built-in energies as a user of plain PyTorch or JAX would write them, and tuned for JAX."""

import functools
import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import jax

X_DIM, Y_DIM = 5, 2
JAX = SimpleNamespace(
    softplus=jax.nn.softplus, relu=jax.nn.relu, exp=jax.numpy.exp, logsumexp=jax.nn.logsumexp
)


def per_input(kind: str, p: Mapping[str, Any], x: Any) -> Any:
    """Compute what depends on x (..., 5): the means, or the first layer's weights over its bias."""
    name, rows = ("means", 2) if kind == "gmm" else ("hyper", Y_DIM + 1)
    return (x @ p[f"{name}.weight"].T + p[f"{name}.bias"]).reshape(*x.shape[:-1], rows, -1)


def energy_of(kind: str, ops: Any, p: Mapping[str, Any]) -> Callable[[Any, Any], Any]:
    """Return the energy as a function of `per_input`'s result and y (..., K, D)."""

    def mixture(means: Any, y: Any) -> Any:
        distances = ((y[..., None, :] - means[..., None, :, :]) ** 2).sum(-1)
        logits = -0.5 * distances * ops.exp(-2 * p["log_sigma"]) - Y_DIM * p["log_sigma"]
        return math.log(4 * math.pi) - ops.logsumexp(logits, -1)

    def network(first: Any, y: Any) -> Any:
        activate = getattr(ops, kind)
        hidden = activate(y @ first[..., :Y_DIM, :] + first[..., Y_DIM:, :])
        return activate(hidden @ p["second.weight"].T + p["second.bias"]) @ p["output.weight"][0]

    return mixture if kind == "gmm" else network


def mixture_slope(log_sigma: Any, means: Any, y: Any) -> Any:
    """Return the mixture's slope in closed form, from means (C, D, ...) and y (D, ...)."""
    log_sigma = log_sigma.reshape(-1, *[1] * y.ndim)
    slopes = (y - means) * jax.numpy.exp(-2 * log_sigma)
    logits = -0.5 * ((y - means) * slopes).sum(1, keepdims=True) - Y_DIM * log_sigma
    return (jax.nn.softmax(logits, 0) * slopes).sum(0)


def mixture_slope_by_terms(log_sigma: Any, means: Any, y: Any) -> Any:
    """The same, with the short sums written out term by term, as our compiler writes them."""
    precisions = jax.numpy.exp(-2 * log_sigma)
    logits = [
        -0.5 * precision * sum((y - mean) ** 2) - Y_DIM * log
        for mean, precision, log in zip(means, precisions, log_sigma, strict=True)
    ]
    top = jax.lax.stop_gradient(functools.reduce(jax.numpy.maximum, logits))
    weights = [jax.numpy.exp(logit - top) for logit in logits]
    terms = zip(weights, precisions, means, strict=True)
    return sum(weight * precision * (y - mean) for weight, precision, mean in terms) / sum(weights)
