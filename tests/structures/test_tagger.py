"""A chain's tags, masks, ends and partition function, against enumeration."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spenlib as sl
from tests.structures import enumeration as every
from tests.structures.enumeration import random_scores, totals

TAGS = torch.tensor([[0, 2, 1, 1], [2, 1, -100, 7], [1, -100, -100, -100]])
MASK = torch.arange(4) < torch.tensor([[4], [2], [1]])


@pytest.fixture(params=[0, 10**9], ids=["step by step", "by products"])
def either_way(request, monkeypatch):
    monkeypatch.setattr("spenlib.structures.chain._FEW_TERMS", request.param)


def with_marginals(chain, scores):
    scores = scores.clone().requires_grad_()
    value = chain.log_partition(scores)
    return value.detach(), torch.autograd.grad(value.sum(), scores)[0]


@pytest.mark.usefixtures("either_way")
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 3), st.integers(0, 9999))
def test_the_partition_function_and_the_marginals_agree_with_enumeration(lengths, classes, seed):
    chain, padded = sl.Chain(lengths), max(lengths) + seed % 2
    scores = random_scores((len(lengths), padded, 1 + classes, classes), seed)
    stacks = [torch.stack(every.chains(length, classes, padded)) for length in lengths]
    values = [totals(*pair) for pair in zip(scores, stacks, strict=True)]
    if any(one.isneginf().all() for one in values):
        with pytest.raises(ValueError, match="no feasible solution.* in batch item"):
            chain.log_partition(scores)
        return
    marginals = [torch.tensordot(v.softmax(0), y, 1) for v, y in zip(values, stacks, strict=True)]
    expected = torch.stack([one.logsumexp(0) for one in values]), torch.stack(marginals)
    torch.testing.assert_close(with_marginals(chain, scores), expected)


@pytest.mark.usefixtures("either_way")
def test_second_derivatives_are_right_beside_a_label_that_nothing_leads_to(g):
    unary = torch.randn(2, 4, 3, generator=g).double().requires_grad_()
    chain, pairs = sl.Chain([4, 2]), torch.tensor([[0, -math.inf, 1]] * 3)
    torch.autograd.gradgradcheck(lambda u: chain.log_partition(chain.pack(u, pairs)), unary)


@pytest.mark.usefixtures("either_way")
def test_long_chains_far_from_zero_are_precise_in_any_dtype(dtype, g):
    scores = (50 + 3 * torch.randn(2, 2, 400, 4, 3, generator=g)).to(dtype)
    scores[..., 1, 2] = -math.inf
    chain = sl.Chain([400, 150])
    value, marginals = with_marginals(chain, scores)
    exact = with_marginals(chain, scores.double())
    single = with_marginals(chain, scores.float())
    assert (value.shape, value.dtype) == ((2, 2), torch.promote_types(dtype, torch.float32))
    for found, atol in (((value, marginals), 4e-3), (single, 3e-4)):
        torch.testing.assert_close(found, exact, atol=atol, rtol=1e-6, check_dtype=False)


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_finite_mask_acts_as_forbidden_and_a_masked_position_as_zeros(mask, g):
    exact = torch.randn(3, 4, 4, 3, generator=g)
    masked, chain = exact.clone(), sl.Chain(mask=MASK)
    exact[:, :, 1, 1], masked[:, :, 1, 1] = -math.inf, mask
    torch.testing.assert_close(with_marginals(chain, masked), with_marginals(chain, exact))
    exact[:, 0, 0], masked[:, 0, 0] = 0, mask
    torch.testing.assert_close(*(chain.log_likelihood(s, TAGS) for s in (masked, exact)))


def test_tags_masks_and_ends_agree_with_the_sums_written_out(g):
    unary, pairs, start, end = (torch.randn(s, generator=g) for s in [(3, 4, 3), (3, 3), 3, 3])
    start[0] = end[2] = -math.inf
    chain = sl.Chain(mask=MASK.long())
    scores = chain.scores(unary, pairs, start=start, end=end)
    best, values = sl.k_best(scores, chain, 3)
    for item, length in enumerate(MASK.sum(1).tolist()):
        sums = {
            y: start[y[0]]
            + unary[item, range(length), y].sum()
            + pairs[y[:-1], y[1:]].sum()
            + end[y[-1]]
            for y in itertools.product(range(3), repeat=length)
        }
        ranked = sorted(sums, key=sums.get, reverse=True)[:3]
        expected = [
            [t if sums[y] > -math.inf else -100 for t in y] + [-100] * (4 - length) for y in ranked
        ]
        assert chain.to_tags(best)[item].tolist() == expected
        torch.testing.assert_close(values[item], torch.stack([sums[y] for y in ranked]))
        own = sums[tuple(TAGS[item, :length].tolist())] - torch.stack([*sums.values()]).logsumexp(0)
        torch.testing.assert_close(chain.log_likelihood(scores, TAGS)[item], own)


def test_tags_go_in_and_come_out_and_costs_count_the_wrong_ones(g):
    chain = sl.Chain(mask=MASK)
    solutions = chain.from_tags(TAGS.to(torch.int8), 3)
    assert torch.equal(chain.to_tags(solutions), TAGS.where(MASK, -100))
    assert torch.equal(chain.argmax(solutions), solutions)
    found = chain.argmax(torch.randn(3, 4, 4, 3, generator=g))
    wrong = ((chain.to_tags(found) != TAGS) & MASK).sum(1)
    assert (found * chain.hamming_costs(TAGS, 3)).sum((1, 2, 3)).tolist() == wrong.tolist()


CHAIN, UNARY, SCORES = sl.Chain(mask=MASK), torch.zeros(3, 4, 3), torch.full((3, 4, 4, 3), 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sl.Chain([1], mask=MASK), "either lengths or mask"),
        (lambda: sl.Chain(mask=~MASK), "mask must be true at one or more.* in batch item 0"),
        (lambda: sl.Chain(mask=MASK.flip(1)), "then false on the padding.* in batch item 1"),
        (lambda: sl.Chain(mask=MASK.float().log()), "mask must be true"),
        (lambda: sl.Chain(mask=MASK[0]), r"mask must have shape \(B, T\)"),
        (lambda: sl.Chain(mask=MASK.tolist()), "mask must be a torch.Tensor"),
        (lambda: CHAIN.scores(UNARY[:2]), "mask must have shape"),
        (lambda: CHAIN.scores(UNARY, start=torch.zeros(4)), r"start must have shape \(3,\)"),
        (lambda: CHAIN.scores(UNARY, end=[0, 0, 0]), "end must be a torch.Tensor"),
        (lambda: CHAIN.from_tags(TAGS, 2), "tags must be from 0 to 1.* in batch item 0"),
        (lambda: sl.Chain().from_tags(TAGS, 3), r"padding \(see mask\).* in batch item 1"),
        (lambda: CHAIN.hamming_costs(TAGS.float(), 3), "tags must have an integer dtype"),
        (lambda: CHAIN.hamming_costs(TAGS, 0), "classes must be a whole number"),
        (lambda: CHAIN.log_likelihood(SCORES, TAGS[:, :3]), r"tags must have shape \(3, 4\)"),
        (lambda: CHAIN.log_partition(UNARY), "scores must have shape"),
        (lambda: CHAIN.log_partition(SCORES * math.nan), "scores hold NaN in batch item 0"),
        (lambda: CHAIN.to_tags(UNARY), "solutions must have shape"),
        (lambda: CHAIN.to_tags(SCORES), "solutions must be 0/1, as from argmax"),
    ],
)
def test_bad_input_names_its_fault(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("shape", [(3, 9), (2, 4)])
def test_a_mask_of_another_shape_is_refused(shape):
    with pytest.raises(ValueError, match=r"mask must have shape .* got \(3, 4\)"):
        sl.Chain(mask=MASK).argmax(sl.Chain.pack(torch.zeros(*shape, 2)))
