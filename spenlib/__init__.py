from spenlib.continuous.domains import Box, Gaussian, Simplex
from spenlib.continuous.energies import GMMEnergy, HyperEnergy, MLPEnergy
from spenlib.continuous.hmc import HMCInfo, sample_hmc
from spenlib.continuous.likelihood import StochasticMLE
from spenlib.continuous.optimizers import GradientDescent, Langevin, Leapfrog, LineSearch
from spenlib.continuous.spen import RandomizedSPEN
from spenlib.continuous.starts import LearnedStarts, StratifiedStarts, UniformStarts
from spenlib.oracle import minimum_bayes_risk, oracle_cost, win_shares
from spenlib.training import History, train
from spenlib.baselines.heads import KHeads
from spenlib.baselines.relaxations import gumbel_sinkhorn, neural_sort, relaxed_subsample
from spenlib.discrete.chain import Chain
from spenlib.discrete.direct import DirectLoss, direct_loss, oracle_direct_loss
from spenlib.discrete.matching import Matching
from spenlib.discrete.noise import NoiseScale, sample_perturbed
from spenlib.discrete.structure import Structure
from spenlib.discrete.topk import Categorical, TopK
