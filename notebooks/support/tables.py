"""SetRegressor at its defaults, beside a tuned K-head network, on tables from scikit-learn."""

import numpy as np
import torch
from sklearn import datasets
from sklearn.cluster import KMeans
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import spenlib as sl
from spenlib.checks import check_choice
from spenlib.datasets import forking_paths
from spenlib.experiments.sweeps import Row, grid
from spenlib.randomness import seeded

TABLES = ("friedman3", "diabetes", "breast cancer", "digits", "forks", "arm", "photograph")
LINKS = np.array([1.0, 0.8])


def joints(angles: np.ndarray) -> np.ndarray:
    """Return the elbow and hand positions (..., 2, 2) of a two-link arm, from angles (..., 2)."""
    heading = angles.cumsum(-1)
    return (LINKS[:, None] * np.stack([np.cos(heading), np.sin(heading)], -1)).cumsum(-2)


def arm(rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy hand positions, and the joint angles that gave them."""
    random = np.random.default_rng(seed)
    angles = random.uniform([-1.5, -2.5], [1.5, 2.5], (rows, 2))
    return joints(angles)[:, -1] + random.normal(0, 0.02, (rows, 2)), angles


def load(table: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs and targets of one of `TABLES`. None needs a download."""
    match check_choice("table", table, TABLES):
        case "friedman3":
            return datasets.make_friedman3(300, noise=0.1, random_state=0)
        case "diabetes":
            return datasets.load_diabetes(return_X_y=True)
        case "breast cancer":  # From ten mean measurements to the ten worst, in standard units.
            values = StandardScaler().fit_transform(datasets.load_breast_cancer().data)
            return values[:, :10], values[:, 20:]
        case "digits":  # From the upper half to the lower.
            values = datasets.load_digits().data
            return values[:, :32], values[:, 32:]
        case "forks":
            tracks = forking_paths(5000, generator=seeded(0))
            now = tracks.past[:, -1:]
            return (tracks.past - now).flatten(1).numpy(), (tracks.future - now).flatten(1).numpy()
        case "arm":
            return arm(10_000)
    # From the colours of four pixels in a row to that of the fifth.
    values = datasets.load_sample_image("china.jpg").reshape(-1, 15)[:50_000].astype(float)
    return values[:, :12], values[:, 12:]


def tuned_heads(
    X: np.ndarray, y: np.ndarray, queries: np.ndarray, k: int, seed: int, device: str
) -> np.ndarray:
    """Predict with the best on validation of twelve K-head networks."""
    inputs, y = StandardScaler().fit(X), y.reshape(len(y), -1)
    centre, spread = y.mean(0), y.var(0).mean() ** 0.5
    parts = train_test_split(
        inputs.transform(X), (y - centre) / spread, test_size=0.15, random_state=seed
    )
    x, x_held, target, target_held = (torch.tensor(part).float().to(device) for part in parts)
    centres = torch.tensor(KMeans(k, random_state=seed).fit(parts[2]).cluster_centers_)
    runs = []
    for setting in grid(width=[64, 256], steps=[300, 1500, 5000], learning_rate=[2e-3, 1e-2]):
        generator, hidden = seeded(seed), [setting.pop("width")] * 2
        model = sl.KHeads(x.shape[1], y.shape[1], k, hidden, centres=centres, generator=generator)
        history = sl.train(
            model.to(device),
            (x, target),
            batch_size=128,
            loss_options=lambda done: {"relax": 0.3 * max(1 - 3 * done, 0)},
            validation=(x_held, target_held),
            validate_every=setting["steps"] // 30,
            generator=generator,
            progress=False,
            **setting,
        )
        runs.append((history.validation[history.best_step], model))
    best = min(runs, key=lambda run: run[0])[1]
    predictions = best(torch.tensor(inputs.transform(queries)).float().to(device))
    return predictions.cpu().numpy() * spread + centre


def trial(table: str, method: str, k: int = 5, seed: int = 0, device: str = "cpu") -> Row:
    """Fit "SetRegressor" or "tuned K heads" on three quarters of a table, and test on the rest."""
    X, y = load(table)
    X, X_test, y, y_test = train_test_split(X, y, random_state=seed)
    truth = torch.tensor(y_test).view(len(y_test), -1)
    row: Row = {"rows": len(X) + len(X_test), "outputs": truth.shape[1]}
    if check_choice("method", method, ("SetRegressor", "tuned K heads")) == "SetRegressor":
        estimator = sl.SetRegressor(k, random_state=seed, device=device).fit(X, y)
        predictions = estimator.predict(X_test)
    else:
        predictions = tuned_heads(X, y, X_test, k, seed, device)
    found = torch.tensor(predictions)
    least = float(sl.win_shares(found, truth).min())
    return row | {"cost": float(sl.oracle_cost(found, truth)), "least_share": least}
