"""The studies of inverse problems: the benchmark, steering, a robot and a costly simulator."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.spatial import distance
from sklearn.cluster import KMeans

import spenlib as sl
from notebooks.support import inverse_rivals as rivals
from notebooks.support import inverse_tasks as tasks
from notebooks.support.inverse_rivals import K, Problem, Solver
from spenlib.experiments.sweeps import Row
from spenlib.randomness import seeded

VALID = 1e-4
"""An answer is valid if the true forward model gives it a mean squared error under this."""
# A constraint is met if it is broken by less than this, a ten-thousandth of a link or so.
_MET = 1e-4
OURS, MANY = "InverseRegressor", 50
# Coverage is noisier than the other scores, so eight answers are judged on this many times as many
# outcomes as fifty are.
_MORE = 3
# Each rival's one setting that matters most, and the five values that it may take.
CANDIDATES: dict[str, tuple[Callable[[Problem, float], Solver], list[float]]] = {
    "K heads": (rivals.heads, [1e-3, 3e-3, 1e-2, 3e-2, 0.1]),
    "tandem": (rivals.tandem, [3, 10, 30, 100, 300]),
    "mixture density": (rivals.mixture, [8, 16, 32, 64, 128]),
    "Neural Adjoint": (rivals.adjoint, [0.01, 0.03, 0.1, 0.3, 1.0]),
    "Neural Adjoint, nearest rows": (rivals.adjoint_from_rows, [1e-3, 3e-3, 0.01, 0.03, 0.1]),
}


def _timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def _fitted(task: tasks.Task, rows: int, seed: int, **options: Any) -> tuple[Problem, float]:
    X, y = task.pairs(rows, seed, 0)
    estimator, seconds = _timed(sl.InverseRegressor(K, random_state=seed, **options).fit, X, y)
    return Problem(X, y, estimator, seeded(seed)), seconds


def _oracle(designs: np.ndarray, y: np.ndarray) -> float:
    return float(sl.oracle_cost(torch.tensor(designs), torch.tensor(y)))


def _believed(problem: Problem, X: np.ndarray, designs: np.ndarray) -> np.ndarray:
    """Return the mean squared errors that the learned forward model gives, (N, K)."""
    learned = tasks.Task(problem.estimator.forward_model(), tasks.ROBOT.prior)
    return learned.errors(X, designs)


def tuning_trial(task: str, rows: int, seed: int, device: str) -> list[Row]:
    """Judge every candidate on validation pairs, with no use of the true forward model.

    K heads are judged by their Oracle-K cost, and the others by their mean log residual.
    """
    problem = _fitted(tasks.TASKS[task], rows, seed, device=device)[0]
    X, y = tasks.TASKS[task].pairs(500, seed, 2)
    results = []
    for method, (fit, settings) in CANDIDATES.items():
        for setting in settings:
            designs = fit(problem, setting)(X, K)
            residual = np.log10(_believed(problem, X, designs) + 1e-12).mean()
            value = _oracle(designs, y) if method == "K heads" else residual
            results.append({"method": method, "setting": setting, "validation": value})
    return results


def trial(
    settings: Sequence[Row], task: str, rows: int, tests: int, seed: int, device: str
) -> list[Row]:
    """Fit every method to the same pairs, and ask each for 8 answers and, if it can, for 50."""
    problem, fit_seconds = _fitted(tasks.TASKS[task], rows, seed, device=device)
    chosen = {row["method"]: row["setting"] for row in settings if row["task"] == task}
    solvers = {name: fit(problem, chosen[name]) for name, (fit, _) in CANDIDATES.items()}
    starts = {name: solvers[name] for name in ("K heads", "tandem")}
    starts |= {"nearest rows": rivals.nearest(problem), "random rows": rivals.scattered(problem)}
    solvers |= {f"{name} + descent": rivals.then_descent(problem, s) for name, s in starts.items()}
    judge = functools.partial(_judged, problem, tasks.TASKS[task], tests, seed)
    ours = judge(OURS, problem.estimator.predict) | {"fit_seconds": fit_seconds}
    return [ours, *(judge(method, solve) for method, solve in solvers.items())]


def _judged(
    problem: Problem, task: tasks.Task, tests: int, seed: int, method: str, solve: Solver
) -> Row:
    """Score one method's answers to fresh outcomes."""
    # Neural Adjoint is so slow, and so far behind in coverage, that fewer outcomes serve.
    count = tests if method.startswith("Neural Adjoint") else _MORE * tests
    X, y = (part[:count] for part in task.pairs(_MORE * tests, seed, 1))
    designs, seconds = _timed(solve, X, K)
    errors = task.errors(X, designs)
    # The learned model picks the first answer of each method that has no order of its own.
    ordered = method == OURS or method.endswith("descent")
    first = 0 if ordered else _believed(problem, X, designs).argmin(1)
    row = {"method": method, "valid": 100 * (errors < VALID).mean(), "seconds": seconds}
    row |= {"oracle": _oracle(designs, y), "r_1": errors[range(len(X)), first].mean()}
    if not method.startswith(("K heads", "tandem", "random")):
        designs, row["seconds_50"] = _timed(solve, X[: count // _MORE], MANY)
        errors = task.errors(X[: count // _MORE], designs)
        row |= {"valid_50": 100 * (errors < VALID).mean(), "r_50": errors.min(1).mean()}
    return row


def speed_trial(
    settings: Sequence[Row], task: str, rows: int, tests: int, seed: int, device: str
) -> list[Row]:
    """Time eight answers from the estimator and from Neural Adjoint, on five sets of outcomes."""
    problem = _fitted(tasks.TASKS[task], rows, seed, device=device)[0]
    chosen = {row["method"]: row["setting"] for row in settings if row["task"] == task}
    adjoint, results = rivals.adjoint(problem, chosen["Neural Adjoint"]), []
    for repeat in range(5):
        X = tasks.TASKS[task].pairs(tests, seed, 1, repeat + 1)[0]
        designs, ours = _timed(problem.estimator.predict, X)
        valid = 100 * (tasks.TASKS[task].errors(X, designs) < VALID).mean()
        results.append({"ours": ours, "adjoint": _timed(adjoint, X, K)[1], "valid": valid})
    return results


def allowed_and_valid(task: tasks.Task, X: np.ndarray, designs: np.ndarray, constraint: Any) -> Any:
    """Mark the answers that meet the constraint and give their outcome, (N, K)."""
    violations = constraint(torch.tensor(X), torch.tensor(designs)).abs().amax(-1).numpy()
    return (violations < _MET) & (task.errors(X, designs) < VALID)


def steering_trial(rows: int, tests: int, seed: int, device: str) -> list[Row]:
    """Steer the planar arm by constraints that training never saw."""
    arm, results = tasks.TASKS["arm"], []
    estimator = _fitted(arm, rows, seed, device=device)[0].estimator
    every, poses = arm.pairs(2 * tests, seed, 1)
    near = every[np.linalg.norm(every, axis=1) < tasks.REACH][:tests]
    every, own = every[:tests], poses[:tests, None, :1]

    def stuck_at_own(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return y[..., :1] - torch.tensor(own)

    for name, constraint, X, slider in [
        ("slider stuck, at each pose's own height", stuck_at_own, every, own),
        ("slider at 0, targets within reach", tasks.stuck_slider, near, 0.0),
        ("slider at 0, all targets", tasks.stuck_slider, every, 0.0),
        ("disc", tasks.outside_disc, every, None),
    ]:
        plain = estimator.predict(X)
        plain[..., :1] = plain[..., :1] if slider is None else slider
        steered, errors = estimator.predict(X, constraint=constraint, return_error=True)
        good = allowed_and_valid(arm, X, steered, constraint)
        marked = np.square(errors).mean(-1) >= VALID
        shares = {
            "unsteered": allowed_and_valid(arm, X, plain, constraint),
            "steered": good,
            "marked": marked & ~good,
            "unmarked": ~marked & ~good,
        }
        results.append({"constraint": name} | {key: 100 * v.mean() for key, v in shares.items()})
    return results


def robot_trial(rows: int, tests: int, seed: int, device: str) -> list[Row]:
    """Reach around a ball with a known forward model, from learned starts and from random ones."""
    robot, constraint = tasks.ROBOT, tasks.outside_ball
    problem = _fitted(robot, rows, seed, device=device, forward=robot.forward)[0]
    X, y = robot.pairs(3 * tests, seed, 1)
    # Each wanted position comes from a pose that is clear of the ball, so that it can be reached.
    clear = np.flatnonzero(constraint(torch.tensor(X), torch.tensor(y)) == 0)[:tests]
    X, y, scatter = X[clear], y[clear], rivals.scattered(problem)

    def run(method: str, count: int) -> Row:
        options = {} if method == OURS else {"start": scatter(X, count)}
        (designs, _), seconds = _timed(
            problem.estimator.predict, X, K, constraint, return_error=True, **options
        )
        good = 100 * allowed_and_valid(robot, X, designs, constraint).mean()
        row = {"method": method, "starts": count, "valid": good, "oracle": _oracle(designs, y)}
        return row | {"seconds": seconds}

    ours, same = run(OURS, K), run("random starts", K)
    count = max(int(np.ceil(K * ours["seconds"] / same["seconds"])), K)
    return [ours, same, run("random starts, equal time", count)]


def simulator_trial(seed: int, device: str) -> list[Row]:
    """Learn the planar arm from 50 rows, and correct eight answers to each of 500 targets."""
    arm, results = tasks.TASKS["arm"], []
    estimator, X = _fitted(arm, 50, seed, device=device)[0].estimator, arm.pairs(500, seed, 1)[0]

    def simulator(y: np.ndarray) -> torch.Tensor:
        runs.append(len(y))
        return arm.forward(torch.tensor(y))

    for calls in (0, 2, 3, 4, 6):
        runs: list[int] = []
        options = {"simulator": simulator, "calls": calls} if calls else {}
        designs = estimator.predict(X, return_error=True, **options)[0]
        distances = np.sqrt(X.shape[1] * arm.errors(X, designs))
        row = {"calls": calls, "runs": sum(runs) / distances.size, "median": np.median(distances)}
        results.append(row | {"within": 100 * (distances < 1e-3).mean()})
    return results


def floor_trial(seed: int, device: str) -> Row:
    """Find what validity itself costs on the sine task, given all the solutions that one wants.

    At 20 outcomes, 8 points are fitted to 1,500 solutions and judged on as many more: free points
    by k-means, and points that are themselves solutions by swapping one at a time.
    """
    X, y = tasks.TASKS["sine"].pairs(1_000_000, seed, 3)
    costs = []
    for outcome in np.quantile(X, (np.arange(20) + 0.5) / 20):
        near = y[np.sort(np.abs(X[:, 0] - outcome).argpartition(3000)[:3000])]
        fitted, fresh = np.split(near, 2)
        table, trials = distance.cdist(fitted[:400], fitted, "sqeuclidean"), []
        for restart in range(5):
            means = KMeans(K, n_init=2, random_state=restart).fit(fitted)
            chosen = list(distance.cdist(means.cluster_centers_, fitted[:400]).argmin(1))
            for _ in range(4 * K):
                others = table[chosen[1:]].min(0)
                chosen = [*chosen[1:], np.minimum(table, others).mean(1).argmin()]
            trials.append((means.cluster_centers_, fitted[chosen]))
        best = [min(sets, key=lambda one: _cost(one, fitted)) for sets in zip(*trials, strict=True)]
        costs.append([_cost(points, fresh) for points in best])
    return dict(zip(("free", "valid"), np.mean(costs, 0), strict=True))


def _cost(points: np.ndarray, targets: np.ndarray) -> float:
    return float(distance.cdist(points, targets, "sqeuclidean").min(0).mean())
