"""Reading what earlier releases stored: files, pickles and state dicts. No other module does.

Each release is named here by the format of its saved estimators, 1 to 3. Importing this module
teaches today's classes to convert old contents as they load.
"""

import collections
import importlib
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from spenlib.baselines.heads import KHeads
from spenlib.descent.gauss_newton import GaussNewton
from spenlib.descent.optimizers import GradientDescent, LineSearch, Unrolled
from spenlib.descent.spen import RandomizedSPEN
from spenlib.descent.starts import LearnedStarts, StratifiedStarts, UniformStarts
from spenlib.direct.objectives import DirectLoss
from spenlib.energies.domains import Gaussian
from spenlib.energies.landscape import BuiltInEnergy
from spenlib.energies.perceptrons import HyperEnergy, MLPEnergy
from spenlib.energies.regions import MANY_AXES, Region
from spenlib.hmc.diagnostics import HMCInfo
from spenlib.randomness import layer, perceptron

Saved = tuple[int, dict[str, Any], dict[str, Tensor]]
"""A fitted estimator's format version, header and tensors."""

# ---- Names in pickles

# A pickle names the module in which each of its classes was. These have since moved.
_OLD_MODULES = """
    continuous continuous.chains continuous.coordinates continuous.diagnostics continuous.domains
    continuous.energies continuous.hmc continuous.landscape continuous.likelihood
    continuous.optimizers continuous.residuals continuous.spen continuous.starts
    discrete discrete.binary discrete.chain discrete.direct discrete.graph discrete.kbest
    discrete.losses discrete.matching discrete.noise discrete.path discrete.structure discrete.topk
    estimators.conformal estimators.ensemble estimators.inverse estimators.network
    estimators.regressor estimators.surrogate
    estimator oracle tabular training units
"""
_MOVED = {
    "Units": "energies.regions.Region",
    "EnergySum": "energies.autodiff.EnergySum",
    "Graph": "structures.graph.Graph",
    "_UserStructure": "structures.structure._UserStructure",
    "problems_of": "hmc.diagnostics.flags_of",  # It is dropped, and never called.
}
# Of these only the contents are read, so plain classes can hold them.
_HOLDERS: dict[str, type] = {
    "Trace": collections.namedtuple("Trace", "position energy gradient log_ratio accepted"),
    "Calibration": collections.namedtuple("Calibration", "levels coverages"),
} | dict.fromkeys(
    ["Coordinates", "TabularSPEN", "Ensemble", "Perceptrons", "InverseNetwork", "Surrogate"],
    nn.Module,
)


def _todays(name: str) -> Any:
    """Return what an old pickle means by `name`."""
    if name in _HOLDERS:
        return _HOLDERS[name]
    if name in _MOVED or name in sys.modules["spenlib"].__all__:
        return pkgutil.resolve_name(f"spenlib.{_MOVED.get(name, name)}")
    raise AttributeError(name)


for _name in _OLD_MODULES.split():
    # A module that remains may no longer hold all that it did.
    _exists = _name in ("training", "estimators.inverse", "oracle")
    _module = importlib.import_module(f"spenlib.{_name}") if _exists else ModuleType(_name)
    vars(sys.modules.setdefault(f"spenlib.{_name}", _module))["__getattr__"] = _todays


# ---- State dicts and pickles of modules

State = dict[str, Any]
Upgrade = Callable[..., None]
_EXTRA = "_extra_state"
_OPTIMIZERS = Unrolled, LineSearch


def _before_loading(*kinds: type[nn.Module]) -> Callable[[Upgrade], Upgrade]:
    """Have modules of these kinds pass a state dict through ``upgrade(module, state, prefix)``."""

    def install(upgrade: Upgrade) -> Upgrade:
        def load(module: nn.Module, state: State, prefix: str, *rest: Any) -> None:
            upgrade(module, state, prefix)
            nn.Module._load_from_state_dict(module, state, prefix, *rest)

        for kind in kinds:
            kind._load_from_state_dict = load  # type: ignore[method-assign, assignment]
        return upgrade

    return install


def _after_unpickling(*kinds: type[nn.Module]) -> Callable[[Callable[..., None]], None]:
    """Have modules of these kinds pass through ``upgrade(module)`` once they are unpickled."""

    def install(upgrade: Callable[..., None]) -> None:
        def restore(module: nn.Module, state: State) -> None:
            nn.Module.__setstate__(module, state)
            upgrade(module)

        for kind in kinds:
            kind.__setstate__ = restore  # type: ignore[method-assign, assignment]

    return install


def _holds_all_weights(module: nn.Module, state: State, prefix: str) -> bool:
    return all(prefix + name in state for name, _ in module.named_parameters())


def _old_region(stored: Tensor) -> tuple[Region, bool]:
    """Read a region of format 2 or 3, and whether it was given. It counts as trained."""
    shift, scale, given = stored.cpu().double().sum(0)
    return Region(shift, scale, fixed=True), bool(given.all())


@_before_loading(Region)
def _region_state(region: Region, state: State, prefix: str) -> None:
    if f"{prefix}shift" in state:  # In format 1, starts with no region had the unit box.
        ends = (state.pop(prefix + end).cpu() for end in ("shift", "scale"))
        old = Region(*ends, gaussian=region.gaussian and region.by_user, fixed=True)
        state[prefix + _EXTRA] = old.get_extra_state()
    elif prefix + _EXTRA in state and state[prefix + _EXTRA].shape[1] == 3:
        old = _old_region(state[prefix + _EXTRA])[0]
        old.gaussian = region.gaussian
        state[prefix + _EXTRA] = old.get_extra_state()


@_before_loading(BuiltInEnergy, KHeads)
def _weights_in_the_users_units(module: nn.Module, state: State, prefix: str) -> None:
    if _holds_all_weights(module, state, prefix):  # Format 1 has no region beside them.
        state.setdefault(f"{prefix}region.{_EXTRA}", Region(fixed=True).get_extra_state())


@_before_loading(MLPEnergy, HyperEnergy)
def _no_local_term(energy: Any, state: State, prefix: str) -> None:
    """Up to format 3 there is none, and the first layer reads x itself."""
    has_local = any(name.startswith(f"{prefix}local.") for name in state)
    by_default = energy.local is not None and energy.y_dim > MANY_AXES
    if by_default and f"{prefix}second.weight" in state and not has_local:
        name = "hyper" if isinstance(energy, HyperEnergy) else "inputs"
        if (first := getattr(energy, name)) is not None:
            first.in_features = energy.local.inputs.in_features
            first.weight.data = first.weight.new_empty(first.out_features, first.in_features)
        energy.local = None
    _weights_in_the_users_units(energy, state, prefix)


@_before_loading(LearnedStarts)
def _starts_in_the_users_units(starts: LearnedStarts, state: State, prefix: str) -> None:
    if f"{prefix}region.shift" in state:  # Format 1.
        points = state[f"{prefix}points"]
        shift, scale = (state[f"{prefix}region.{end}"].to(points) for end in ("shift", "scale"))
        state[f"{prefix}points"] = (points - shift) / scale
        if starts.weight is not None:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] / scale[..., None]


@_before_loading(*_OPTIMIZERS)
def _optimizer_without_units(optimizer: Any, state: State, prefix: str) -> None:
    state.setdefault(f"{prefix}units.{_EXTRA}", optimizer.units.get_extra_state())


@_before_loading(GaussNewton)
def _default_of_five_steps(optimizer: GaussNewton, state: State, prefix: str) -> None:
    for name, weight in optimizer.named_parameters():
        if len(state.get(prefix + name, ())) == 5 and len(weight) == 20:
            weight.data = weight.data[:5].clone()


@_before_loading(RandomizedSPEN)
def _spen_state(model: RandomizedSPEN, state: State, prefix: str) -> None:
    """The model held the units of its steps, which are now derived or held by the optimizer."""
    units, energy, starts = (
        f"{prefix}{part}.{_EXTRA}" for part in ("optimizer.units", "energy.region", "starts.region")
    )
    if (stored := state.pop(f"{prefix}coordinates.units.{_EXTRA}", None)) is None:
        # Format 1 descended in the user's units.
        old, keep = Region(fixed=True), _holds_all_weights(model, state, prefix)
    else:
        old, measured = _old_region(stored)
        keep = measured or (energy not in state and old.identity)
        for region in model.energy_regions():
            region.gaussian = (region if region.fixed else model.region or region).gaussian
        # Starts with no weights or region of their own followed the energy, as they still do.
        follow = isinstance(model.starts, UniformStarts | StratifiedStarts) and energy in state
        if follow and not (_old_region(state[starts])[1] or _old_region(state[energy])[0].identity):
            state[starts] = Region().get_extra_state()
    if keep and isinstance(model.optimizer, _OPTIMIZERS):
        state.setdefault(units, old.get_extra_state())


@_before_loading(DirectLoss)
def _epsilon_alone(loss: DirectLoss, state: State, prefix: str) -> None:
    """Format 1 holds a given epsilon as a number. Later ones hold its bits, given or not."""
    if (stored := state.get(prefix + _EXTRA)) is not None and np.ndim(stored) == 0:
        bits = isinstance(stored, Tensor) and not stored.is_floating_point()
        epsilon = np.int64(int(stored)).view(np.float64) if bits else float(stored)
        numbers = np.array([epsilon, loss.limit, loss._given or not bits])
        state[prefix + _EXTRA] = torch.from_numpy(numbers.view(np.int64))


@_after_unpickling(Region)
def _region_pickle(region: Any) -> None:
    if "_fixed" in vars(region):
        return
    old = dict(vars(region))
    ends = old["exact"] if "exact" in old else (region.shift.cpu(), region.scale.cpu())
    Region.__init__(region, *ends, gaussian=isinstance(region, Gaussian), fixed=True)
    region.by_user = True
    # The module that holds the region reads this, to finish its own conversion.
    region.old_state = region.get_extra_state()[:, :3] if "exact" in old else None
    if "exact" in old:
        region.old_state[0, 2] = old["given"]


@_after_unpickling(BuiltInEnergy, KHeads, *_OPTIMIZERS)
def _pickle_without_region(module: nn.Module) -> None:
    name = "units" if isinstance(module, _OPTIMIZERS) else "region"
    if not hasattr(module, name):
        setattr(module, name, Region(fixed=name == "region"))
    if isinstance(module, MLPEnergy | HyperEnergy) and not hasattr(module, "local"):
        module.local = None
    if isinstance(module, KHeads) and not hasattr(module, "savings"):
        zeros = module._last.bias.new_zeros(module.shape[0])
        module.register_buffer("savings", zeros, persistent=False)
        vars(module).setdefault("_centred", False)


@_after_unpickling(LearnedStarts)
def _starts_pickle(starts: LearnedStarts) -> None:
    if vars(starts.region).pop("old_state", True) is None:  # Format 1.
        shift, scale = starts.region.read()
        starts.load_state_dict(
            dict(starts.named_parameters()) | {"region.shift": shift, "region.scale": scale}
        )


@_after_unpickling(RandomizedSPEN)
def _spen_pickle(model: RandomizedSPEN) -> None:
    if vars(model).pop("_curvature_checked", None) is None:
        return
    state = {
        f"{name}.{_EXTRA}": stored
        for name, part in model.named_modules(remove_duplicate=False)
        if (stored := getattr(part, "old_state", None)) is not None
    }
    model._modules.pop("coordinates", None)
    model.load_state_dict(state or dict(model.named_parameters()), strict=False)


@_after_unpickling(DirectLoss)
def _loss_pickle(loss: DirectLoss) -> None:
    if "epsilon" in vars(loss):  # Format 1.
        loss.epsilon, loss._latest = vars(loss).pop("epsilon"), []


def _info_pickle(info: HMCInfo, state: State) -> None:
    """An old record is judged by today's checks, from its draws. Format 1 has no counts."""
    if "_flags" not in state:
        state = {name: state[name] for name in state.keys() - {"_judge", "problems"}}
    vars(info).update({"warmup": 0, "steps": 0, "_flags": {}} | state)


HMCInfo.__setstate__ = _info_pickle  # type: ignore[attr-defined]


# ---- Estimators


def take_fitted_parts(state: dict[str, Any]) -> Saved | None:
    """Move the fitted parts out of an old pickle's `state`, as a file would have held them."""
    if "model_" not in state:
        return None
    model, calibration = state.pop("model_"), state.pop("calibration_", None)
    if "scaling_" in state:
        version = 3 if "power_" in state or hasattr(model, "spacing") else 2
        arrays = vars(state.pop("scaling_")) | (calibration._asdict() if calibration else {})
    else:
        version = 1
        arrays = {
            name: state.pop(f"{name}_") for name in ("x_mean", "x_scale", "y_mean", "y_scale")
        }
    tensors = model.state_dict() | {
        f"{name}_": torch.tensor(array) for name, array in arrays.items()
    }
    names = list(state.pop("feature_names_in_", []))
    attributes = {name: state.pop(name) for name in list(state) if name.endswith("_")}
    return (
        version,
        {"sizes": model.sizes, "attributes": attributes, "feature_names": names},
        tensors,
    )


def upgrade_estimator(kind: str, saved: Saved) -> None:
    """Bring a saved estimator's header and tensors up to today's format, in place."""
    (_upgrade_set_regressor if kind == "SetRegressor" else _upgrade_inverse_regressor)(*saved)


def _upgrade_set_regressor(version: int, header: State, tensors: dict[str, Tensor]) -> None:
    attributes, sizes = header["attributes"], header["sizes"]
    if version < 2:
        attributes["outliers_"] = []
        tensors.update(skewed_=torch.empty(0, dtype=torch.int64), knots_=torch.empty(0, 0))
        # For a pyarrow table, format 1 holds the columns' contents in place of their names.
        attributes["columns_"]["X"] = header["feature_names"] or attributes["columns_"]["X"]
    if version < 3:
        attributes["power_"] = 2
    if version < 4 and "folds" in sizes:  # The other network is a TabularSPEN.
        sizes["rare"] = 0
        tensors["lines"] = torch.zeros(sizes["folds"], sizes["x_dim"] + sizes["y_dim"] + 1, 0)
        tensors["log_distances"] = tensors.pop("log_reaches")
        tensors.update(tuned_=torch.tensor(0), serial_=torch.tensor(False))


def _upgrade_inverse_regressor(version: int, header: State, tensors: dict[str, Tensor]) -> None:
    attributes = header["attributes"]
    if version < 3:  # It has no logarithmic columns, outliers or spacing.
        for rows in attributes["units_"].values():
            rows += [[0.0] * len(rows[0])] * 2
        attributes["outliers_"], tensors["spacing"] = [], torch.tensor(torch.inf)
    if version < 4:  # Numbers move from the header to the tensors. The manifold has no equations.
        units = attributes.pop("units_")
        mean, spread, _, width = np.array(units["X"])
        scale = spread * np.where(width > 0, width * np.cosh(mean * (width > 0)), 1)
        moved = {"x_axes.columns": units["X"], "y_axes.columns": units["y"]}
        moved |= {
            "bounds": attributes.pop("bounds_"),
            "noise": attributes.pop("forward_error_") / scale,
        }
        for name in ("degree", "directions", "means", "coefficients", "limits"):
            moved[f"manifold.{name}"] = []
        tensors |= {name: torch.tensor(value, dtype=torch.float64) for name, value in moved.items()}
        header["sizes"] = {name: header["sizes"][name] for name in ("features", "k", "width")}
        del attributes["tolerance_"], tensors["weights"]


class TabularSPEN(nn.Module):
    """The network of a :class:`SetRegressor` of format 1 or 2. It only predicts."""

    block = 4096
    y_std: Tensor
    stretch: Tensor

    def __init__(self, x_dim: int, y_dim: int, k: int, width: int, generator: Generator) -> None:
        super().__init__()
        self.k, self.sizes = k, {"x_dim": x_dim, "y_dim": y_dim, "k": k, "width": width}
        self.relevance = nn.Parameter(torch.ones(x_dim))
        self.encoder = perceptron(x_dim, width, width, width, generator=generator).append(nn.SiLU())
        features, region = width + x_dim, Gaussian(0, 0.5)
        self.frame = layer(nn.Linear, features, 2 * y_dim, generator=generator)
        starts = LearnedStarts(k, y_dim, region=region, x_dim=features, generator=generator)
        energy = MLPEnergy(
            features, y_dim, region=region, sharpness=2, local=0, generator=generator
        )
        self.spen = RandomizedSPEN(energy, starts, GradientDescent(2, step_size=1.2))
        self.ranker = perceptron(features, width // 2 + 1, k, generator=generator)
        self.trend = layer(nn.Linear, x_dim, y_dim, generator=generator)
        self.register_buffer("y_std", torch.ones(y_dim))
        self.register_buffer("stretch", torch.ones(()))
        self.float()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the points and their log chances, and NaN for the radii that it never learned."""
        inputs = 6 * (x / 6).asinh() * self.relevance
        features = torch.cat([self.encoder(inputs), inputs], 1)
        centre, spread = self.frame(features)[:, None].chunk(2, -1)
        centre = torch.addcmul(self.trend(x)[:, None], centre, self.y_std)
        spread = functional.softplus(spread + 0.5) * self.y_std
        points = torch.addcmul(centre, spread, self.spen(features))
        points = torch.lerp(points.mean(1, keepdim=True), points, self.stretch)
        log_chances = self.ranker(features).log_softmax(1)
        return points, log_chances, torch.full_like(log_chances, torch.nan)
