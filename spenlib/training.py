"""The one training loop: batches, schedule, validation, progress and history."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Generator, Tensor, nn
from tqdm import tqdm

from spenlib.checks import check_choice, check_count, check_finite, check_positive, check_tensor
from spenlib.randomness import permutation, seeded

Batch = Sequence[Tensor]
_VALIDATION_ROWS = 4096


@dataclass
class History:
    """What happened in a run of :func:`train`.

    Attributes:
        loss: The training loss at every step.
        validation: The validation cost, by the number of steps taken.
        best_step: The number of steps behind the weights that the model ends with.
    """

    loss: list[float] = field(default_factory=list)
    validation: dict[int, float] = field(default_factory=dict)
    best_step: int = 0


class _Snapshot:
    """A reusable copy of a model's parameters and buffers."""

    def __init__(self, model: nn.Module) -> None:
        self.live = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]
        self.saved = [tensor.clone() for tensor in self.live]

    def save(self) -> None:
        torch._foreach_copy_(self.saved, self.live)

    def restore(self) -> None:
        torch._foreach_copy_(self.live, self.saved)


def _check_rows(name: str, data: Batch) -> None:
    if isinstance(data, Tensor) or not len(data):
        raise TypeError(f"{name} must be a tuple of tensors, such as (x, y)")
    for index, tensor in enumerate(data):
        check_tensor(f"{name}[{index}]", tensor, floating=False)
        check_finite(f"{name}[{index}]", tensor)
    if len({len(tensor) for tensor in data}) > 1:
        lengths = [len(tensor) for tensor in data]
        raise ValueError(f"the tensors in {name} must have equal lengths, got {lengths}")


def minibatches(data: Batch, size: int, generator: Generator | None) -> Iterator[Batch]:
    """Yield full batches of rows without end, in a new order on every pass."""
    rows = len(data[0])
    size = min(size, rows)
    while True:
        order = permutation(rows, generator).to(data[0].device)
        for chosen in order[: rows - rows % size].split(size):
            yield [tensor.index_select(0, chosen) for tensor in data]


def _restarting(source: Iterable[Batch]) -> Iterator[Batch]:
    while (first := next(batches := iter(source), None)) is not None:
        yield first
        yield from batches
    raise ValueError("data ran out of batches: lower steps, or pass a source that can restart")


def _validation_cost(model: Any, validation: Batch | Callable[[], float]) -> float:
    model.eval()
    with torch.no_grad():
        if callable(validation):
            return float(validation())
        # The same noise at every check, so that the checks differ only by the weights.
        generator = seeded(0)
        parts = zip(*(tensor.split(_VALIDATION_ROWS) for tensor in validation), strict=True)
        total = sum(float(model.loss(*part, generator=generator)) * len(part[0]) for part in parts)
        return total / len(validation[0])


def _cosine(done: float) -> float:
    """Rise over the first twentieth of the run, then fall to zero along a cosine."""
    return min(0.04 + 19.2 * done, 1.0) * (1 + math.cos(math.pi * done)) / 2


_SCHEDULES: dict[str, Callable[[float], float]] = {"cosine": _cosine, "constant": lambda _: 1.0}


def train(
    model: nn.Module,
    data: Batch | Iterable[Batch],
    *,
    steps: int = 1000,
    batch_size: int = 64,
    learning_rate: float = 1e-2,
    schedule: str = "cosine",
    optimizers: Sequence[torch.optim.Optimizer] | None = None,
    clip: float | None = 1.0,
    loss_options: Callable[[float], Mapping[str, Any]] | None = None,
    validation: Batch | Callable[[], float] | None = None,
    validate_every: int = 100,
    patience: int | None = None,
    generator: Generator | None = None,
    progress: bool = True,
) -> History:
    """Minimise ``model.loss(*batch, generator=generator)`` and leave the model in eval mode.

    Args:
        model: Any module with such a ``loss`` method.
        data: Tensors with one row an example, such as ``(x, y)``, or a source of batches,
            such as a generator or a DataLoader, which is restarted when it ends.
        steps: The most updates to make.
        batch_size: Rows in a batch, when `data` holds tensors.
        learning_rate: Adam's peak rate.
        schedule: ``"cosine"``, with a short warm-up, or ``"constant"``.
        optimizers: Used in place of Adam, each at its own peak rate.
        clip: The largest norm of the gradient, or None for no limit.
        loss_options: Maps the share of training done, 0 to 1, to keywords for ``model.loss``.
            ``lambda done: {"relax": 0.1 * (1 - done)}`` anneals the relaxed Oracle-K cost.
        validation: Held-out tensors for ``model.loss``, or a function that returns a cost.
            The model ends with the weights that did best on it.
        validate_every: Steps between validations.
        patience: Stop after this many steps without a better validation cost or, with no
            validation, without a better training loss.
        generator: The source of all randomness.
        progress: Whether to show a progress bar.

    Raises:
        FloatingPointError: The loss or its gradient is not finite. After this or any other
            interruption, the model holds the last weights that gave a finite loss.
    """
    check_count("steps", steps)
    check_count("validate_every", validate_every)
    rate = _SCHEDULES[check_choice("schedule", schedule, _SCHEDULES)]
    limit = math.inf if clip is None else check_positive("clip", clip)
    wait = math.inf if patience is None else check_count("patience", patience)
    if isinstance(data, Sequence | Tensor):
        _check_rows("data", data)  # type: ignore[arg-type]
        batches = minibatches(data, check_count("batch_size", batch_size), generator)  # type: ignore[arg-type]
    else:
        batches = _restarting(data)
    if validation is not None and not callable(validation):
        _check_rows("validation", validation)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if optimizers is None:
        check_positive("learning_rate", learning_rate)
        # In half precision Adam's usual epsilon rounds to zero, and it divides by zero.
        eps = max([1e-8, *(torch.finfo(parameter.dtype).tiny for parameter in parameters)])
        optimizers = [torch.optim.Adam(parameters, learning_rate, eps=eps, fused=True)]
    peaks = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    objective: Callable[..., Tensor] = model.loss  # type: ignore[assignment]

    history, good, best = History(), _Snapshot(model), _Snapshot(model)
    least, least_step = math.inf, 0
    bar = tqdm(total=steps, desc="training", disable=not progress, leave=False)
    model.train()
    try:
        for step, batch in zip(range(1, steps + 1), batches, strict=False):
            done = (step - 1) / steps
            for parameter in parameters:
                parameter.grad = None
            with torch.enable_grad():
                options = loss_options(done) if loss_options else {}
                loss = objective(*batch, generator=generator, **options)
                if not loss.requires_grad:
                    raise ValueError(
                        "the loss has no gradient; LineSearch, for one, cannot be trained"
                    )
                loss.backward()
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            norm = float(torch.stack(torch._foreach_norm(gradients)).norm())
            value = loss.item()
            if not math.isfinite(value + norm):
                raise FloatingPointError(
                    f"training diverged at step {step}: the loss is {value:g} and its gradient "
                    f"has norm {norm:g}. Try a lower learning_rate."
                )
            good.save()
            if norm > limit:
                torch._foreach_mul_(gradients, limit / norm)
            for group, peak in peaks:
                group["lr"] = peak * rate(done)
            for optimizer in optimizers:
                optimizer.step()
            history.loss.append(value)
            bar.set_postfix_str(f"loss {value:.4g}", refresh=False)
            bar.update()

            if validation is not None:
                if step % validate_every and step < steps:
                    continue
                value = history.validation[step] = _validation_cost(model, validation)
                model.train()
            if value < least:
                least, least_step = value, step
                if validation is not None:
                    best.save()
            elif step - least_step >= wait:
                break
        if validation is not None and not least_step:
            raise FloatingPointError("the validation cost was never finite")
    except BaseException as error:
        good.restore()
        error.add_note(
            f"Training stopped at step {len(history.loss) + 1}; the last good weights are kept."
        )
        raise
    finally:
        bar.close()
        model.eval()
        for group, peak in peaks:
            group["lr"] = peak
    history.best_step = len(history.loss)
    if validation is not None:
        best.restore()
        history.best_step = least_step
    return history
