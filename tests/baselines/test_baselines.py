import pytest
import torch

import spenlib as sl


def test_heads_cover_both_modes(device, g):
    x = torch.rand(200, 1, generator=g).to(device)
    y = torch.stack([x + 1, -x - 1], 1)
    model = sl.KHeads(1, 1, 2, centres=torch.tensor([[-0.1], [0.1]]), generator=g).to(device)
    sl.train(model, (x, y), steps=200, generator=g, progress=False)
    assert sl.oracle_cost(model(x), y) < 1e-3


def test_sinkhorn_is_doubly_stochastic_and_tends_to_the_matching(device, g):
    scores = torch.randn(3, 4, 4, generator=g).to(device)
    soft = sl.gumbel_sinkhorn(scores, iterations=300, samples=2, generator=g)
    torch.testing.assert_close(soft.sum(-1), soft.sum(-2), atol=1e-3, rtol=0)
    cold = sl.gumbel_sinkhorn(scores, temperature=0.02, iterations=2000, sigma=0)[0]
    assert torch.equal(cold.round(), sl.Matching().argmax(scores))


def test_top_k_relaxations_tend_to_the_hard_choice(device, g):
    scores = torch.randn(5, 7, generator=g).double().to(device)
    rows = sl.neural_sort(scores, 3, temperature=1e-5)[0]
    torch.testing.assert_close((rows @ scores[..., None])[..., 0], scores.topk(3).values)
    weights = sl.relaxed_subsample(scores, 3, temperature=1e-5, sigma=0)[0]
    torch.testing.assert_close(weights, sl.TopK(3).argmax(scores))


@pytest.mark.parametrize("relaxation", [sl.neural_sort, sl.relaxed_subsample])
def test_stochastic_relaxations_draw_from_the_softmax(relaxation, g):
    scores = torch.tensor([[1.0, 0.0, -1.0]])
    drawn = relaxation(scores, 1, temperature=0.01, sigma=1.0, samples=20_000, generator=g)
    torch.testing.assert_close(drawn.mean(0).view(1, 3), scores.softmax(1), atol=0.015, rtol=0)
    with pytest.raises(ValueError, match="above the number of candidates"):
        relaxation(scores, 4)


def test_relaxations_keep_their_dtype(dtype, g):
    scores = torch.randn(1, 3, 3, generator=g).to(dtype)
    for soft in (
        sl.gumbel_sinkhorn(scores),
        sl.neural_sort(scores[0], 2),
        sl.relaxed_subsample(scores[0], 2),
    ):
        assert soft.dtype == dtype
        assert soft.isfinite().all()


def test_neural_sort_is_right_in_half_precision(dtype, g):
    scores = (50 * torch.randn(4, 200, generator=g)).to(dtype)
    found, expected = (sl.neural_sort(s, 5).double() for s in (scores, scores.double()))
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("sigma", [0.0, 0.5])
def test_relaxations_have_the_gradient_of_finite_differences(sigma, g):
    def relax(scores):
        options = {"sigma": sigma, "samples": 2, "generator": torch.Generator().manual_seed(1)}
        return (
            sl.gumbel_sinkhorn(scores, **options),
            sl.neural_sort(scores[0], 2, **options),
            sl.relaxed_subsample(scores[0], 2, **options),
        )

    assert torch.autograd.gradcheck(
        relax, torch.randn(1, 3, 3, generator=g).double().requires_grad_()
    )


def test_no_head_is_left_that_never_wins(g):
    # One head learns the trend first, and would then win every target for good.
    x = torch.randn(1000, 5, generator=g)
    y = x @ torch.randn(5, 30, generator=g) + 0.1 * torch.randn(1000, 30, generator=g)
    model = sl.KHeads(5, 30, 8, generator=g)
    sl.train(model, (x, y), steps=500, generator=g, progress=False)
    assert (sl.win_shares(model(x), y) > 0).all()
    torch.testing.assert_close(model.train().loss(x, y), sl.oracle_cost(model(x), y))


def test_a_head_keeps_a_rare_outcome(g):
    y = torch.randn(4000, 1, generator=g) + 30 * (torch.arange(4000) % 300 == 0)[:, None]
    model = sl.KHeads(1, 1, 3, 8, generator=g)
    sl.train(model, (0 * y, y), steps=800, generator=g, progress=False)
    assert model(torch.zeros(1, 1)).max().item() == pytest.approx(30, abs=1)
