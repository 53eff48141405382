import numpy as np
import pytest
import torch

import spenlib as sl


def test_the_energy_is_its_formula_and_the_gradient_is_autograds(g):
    ties = torch.randint(-3, 3, (5, 5), generator=g) * 1000
    energy = sl.PairwiseEnergy(5, ties).double()
    assert not energy.matrix().any()
    with torch.no_grad():
        energy.weight.normal_(generator=g)
        energy.log_input_weight.fill_(np.log(3))
    weight_of = dict(zip(ties.unique().tolist(), energy.weight.tolist(), strict=True))
    x = torch.randn(2, 5, generator=g, dtype=torch.float64)
    y = torch.rand(2, 3, 5, generator=g, dtype=torch.float64, requires_grad=True)
    pairs = [(i, j) for i in range(5) for j in range(5)]
    expected = sum(weight_of[int(ties[i, j])] * y[..., i] * y[..., j] for i, j in pairs) / 2
    expected = expected - 3 * (x[:, None] * y).sum(-1)
    torch.testing.assert_close(energy(x, y), expected)
    slope = torch.autograd.grad(expected.sum(), y)[0]
    torch.testing.assert_close(energy.condition(x).gradient(y), slope)


def test_ties_may_be_an_array_and_clues_may_be_integers():
    energy = sl.PairwiseEnergy(3, np.eye(3, dtype=np.int32))
    assert energy.weight.shape == (2,)
    assert energy(torch.tensor([[1, 0, 1]]), torch.ones(1, 1, 3)).item() == -2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sl.PairwiseEnergy(3, torch.eye(3)), TypeError, "ties must hold integers"),
        (lambda: sl.PairwiseEnergy(3, "rows"), TypeError, "ties must hold integers"),
        (lambda: sl.PairwiseEnergy(3, [[1, 2], [2, 1]]), ValueError, r"ties .* \(3, 3\)"),
        (lambda: sl.PairwiseEnergy(0), ValueError, "^dim must be"),
        (lambda: sl.PairwiseEnergy(10**7), MemoryError, "dim=10000000"),
        (
            lambda: sl.PairwiseEnergy(3)(torch.ones(1, 4), torch.ones(1, 1, 3)),
            ValueError,
            r"x must have shape \(B, 3\)",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
