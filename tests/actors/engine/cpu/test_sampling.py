import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from actors.engine.cpu.sampling import apply_top_k_top_p, gumbel_sample_cpu


def sample(logits, seeds, positions, temperature=1.0):
    rows = len(seeds)
    return gumbel_sample_cpu(
        logits.expand(rows, -1),
        torch.arange(rows),
        torch.full((rows,), temperature),
        torch.as_tensor(seeds),
        torch.as_tensor(positions),
        True,
        False,
        False,
    )


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_softmax_into_its_tail(varying):
    draws = 20_000
    # Each of the last thousand tokens wins only with noise of the kind that is usually skipped.
    logits = torch.tensor([0.0, -1, -torch.inf, 0.5, -2, *[-8] * 1000]) * 2
    counting, constant = np.arange(draws), np.full(draws, -7)
    keys = (counting, constant + 10) if varying == "seed" else (constant, counting)

    counts = sample(logits, *keys, temperature=2.0).clamp(max=5).bincount().numpy()

    chances = (logits.double() / 2).softmax(0).numpy()
    expected = draws * np.array([*chances[:5], chances[5:].sum()])
    assert counts[2] == 0
    assert chisquare(np.delete(counts, 2), np.delete(expected, 2)).pvalue > 0.001


def test_a_draw_does_not_depend_on_the_rest_of_the_batch():
    logits = torch.zeros(5000)
    together = sample(logits, [1, 2, 1, 1], [9, 9, 10, 9]).tolist()
    assert together[0] == together[3] == sample(logits, [1], [9])
    assert len(set(together)) == 3


def test_top_k_and_top_p_keep_what_vllm_keeps():
    logits = 3 * torch.randn(6, 1000, generator=torch.Generator().manual_seed(0))
    logits[:, :100] = -torch.inf
    top_k = torch.tensor([1, 50, 1000, 1000, 20, 950])
    top_p = torch.tensor([1, 1, 0.9, 1e-6, 0.5, 1])
    for k, p in (top_k, top_p), (top_k, None), (None, top_p):
        expected = apply_top_k_top_p_pytorch(logits.clone(), k, p)
        assert torch.equal(apply_top_k_top_p(logits.clone(), k, p), expected)
