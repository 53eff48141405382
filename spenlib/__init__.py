"""Randomized structured prediction: K good, different answers where one is not enough."""

from typing import TYPE_CHECKING

from spenlib import datasets, migrations  # noqa: F401
from spenlib.baselines.heads import KHeads
from spenlib.baselines.relaxations import gumbel_sinkhorn, neural_sort, relaxed_subsample
from spenlib.descent.dynamics import Langevin, Leapfrog
from spenlib.descent.gauss_newton import GaussNewton
from spenlib.descent.optimizers import GradientDescent, LineSearch, MirrorDescent
from spenlib.descent.spen import RandomizedSPEN
from spenlib.descent.starts import LearnedStarts, StratifiedStarts, UniformStarts
from spenlib.direct.losses import AnyLoss, F1Loss, Loss
from spenlib.direct.noise import NoiseScale, sample_perturbed
from spenlib.direct.objectives import DirectLoss, OracleDirectLoss, direct_loss, oracle_direct_loss
from spenlib.energies.domains import Box, Gaussian, Periodic, Simplex
from spenlib.energies.gmm import GMMEnergy
from spenlib.energies.landscape import ClosedFormEnergy, Landscape
from spenlib.energies.pairwise import PairwiseEnergy
from spenlib.energies.perceptrons import HyperEnergy, MLPEnergy
from spenlib.energies.residual import ResidualEnergy
from spenlib.evaluation import minimum_bayes_risk, oracle_cost, win_shares
from spenlib.hmc.diagnostics import HMCInfo
from spenlib.hmc.likelihood import StochasticMLE
from spenlib.hmc.sampler import sample_hmc
from spenlib.oracle import squared_distance
from spenlib.structures.binary import Binary
from spenlib.structures.chain import Chain
from spenlib.structures.kbest import distinct_argmax, k_best
from spenlib.structures.matching import Matching
from spenlib.structures.path import ShortestPath
from spenlib.structures.structure import Structure
from spenlib.structures.topk import Categorical, TopK
from spenlib.training.loop import History, train

if TYPE_CHECKING:
    from spenlib.estimators.inverse.regressor import InverseRegressor
    from spenlib.estimators.sets.regressor import SetRegressor
else:

    def __getattr__(name: str) -> type:
        # Importing scikit-learn takes as long as importing PyTorch, so it waits until needed.
        if name not in ("InverseRegressor", "SetRegressor"):
            raise AttributeError(f"module 'spenlib' has no attribute {name!r}")
        from spenlib.estimators.inverse.regressor import InverseRegressor
        from spenlib.estimators.sets.regressor import SetRegressor

        return InverseRegressor if name == "InverseRegressor" else SetRegressor


__version__ = "0.2.0"

__all__ = [
    "AnyLoss",
    "Binary",
    "Box",
    "Categorical",
    "Chain",
    "ClosedFormEnergy",
    "DirectLoss",
    "F1Loss",
    "GMMEnergy",
    "GaussNewton",
    "Gaussian",
    "GradientDescent",
    "HMCInfo",
    "History",
    "HyperEnergy",
    "InverseRegressor",
    "KHeads",
    "Landscape",
    "Langevin",
    "Leapfrog",
    "LearnedStarts",
    "LineSearch",
    "Loss",
    "MLPEnergy",
    "Matching",
    "MirrorDescent",
    "NoiseScale",
    "OracleDirectLoss",
    "PairwiseEnergy",
    "Periodic",
    "RandomizedSPEN",
    "ResidualEnergy",
    "SetRegressor",
    "ShortestPath",
    "Simplex",
    "StochasticMLE",
    "StratifiedStarts",
    "Structure",
    "TopK",
    "UniformStarts",
    "datasets",
    "direct_loss",
    "distinct_argmax",
    "gumbel_sinkhorn",
    "k_best",
    "minimum_bayes_risk",
    "neural_sort",
    "oracle_cost",
    "oracle_direct_loss",
    "relaxed_subsample",
    "sample_hmc",
    "sample_perturbed",
    "squared_distance",
    "train",
    "win_shares",
]
