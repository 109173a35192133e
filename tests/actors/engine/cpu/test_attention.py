"""The paged attention kernels against attention written out in torch."""

import numpy as np
import pytest
import torch

from actors.engine.cpu.attention import Batch, PagedAttention, share_torch_threads

# Tokens in all, and how many of them are new: decodes, first chunks and later chunks.
REQUESTS = [(1, 1), (16, 1), (17, 1), (150, 1), (5, 5), (47, 47), (90, 33), (64, 2)]


def plain_attention(query, key, value, scale, window, soft_cap):
    group = query.shape[1] // key.shape[1]
    key, value = (x.float().repeat_interleave(group, dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    age = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
    scores.masked_fill_((age < 0) | (age >= (window or len(key))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def step(attention, cache, tables, spans, queries, keys, values, threads):
    """Run a span of each request's tokens, laid out as a fused projection leaves them."""
    block_size = cache.shape[2]
    parts = [
        [x[i][start:end] for i, (start, end) in spans.items()] for x in (queries, keys, values)
    ]
    parts = [torch.cat(part) for part in parts]
    query, key, value = torch.cat(parts, dim=1).split([part.shape[1] for part in parts], dim=1)
    slots = [
        tables[i, token // block_size] * block_size + token % block_size
        for i, span in spans.items()
        for token in range(*span)
    ]
    batch = Batch(
        slots=np.array(slots, np.int64),
        query_starts=np.cumsum(
            [0, *(end - start for start, end in spans.values())], dtype=np.int32
        ),
        lengths=np.array([end for _, end in spans.values()], np.int32),
        block_table=tables[list(spans)],
        threads=threads,
    )
    return attention.forward(
        None, query, key, value, cache, batch, torch.empty(query.shape).to(query)
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size", "window", "soft_cap", "dtype"),
    [
        (9, 3, 64, 16, None, None, torch.float32),
        (9, 3, 64, 16, None, None, torch.bfloat16),
        (2, 2, 80, 32, None, None, torch.float32),
        (7, 1, 16, 48, None, None, torch.float32),
        (4, 2, 128, 16, 20, None, torch.float32),
        (2, 2, 32, 32, 1, None, torch.float32),
        (4, 2, 32, 16, 33, 2.0, torch.float32),
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_mixed_batch_matches_plain_attention(
    heads, kv_heads, head_size, block_size, window, soft_cap, dtype, threads
):
    share_torch_threads()
    torch.manual_seed(0)
    scale = 3 * head_size**-0.5
    attention = PagedAttention(heads, head_size, scale, kv_heads, None, window, "auto", soft_cap)
    tables = torch.randperm(len(REQUESTS) * 10).view(-1, 10).int().numpy()
    # Whatever an earlier request left in a block must not reach the output.
    cache = torch.full((tables.size, kv_heads, block_size, 2 * head_size), torch.nan, dtype=dtype)
    inputs = [
        [torch.randn(length, count, head_size).to(dtype) for length, _ in REQUESTS]
        for count in (heads, kv_heads, kv_heads)
    ]
    earlier = {i: (0, length - new) for i, (length, new) in enumerate(REQUESTS) if length > new}
    now = {i: (length - new, length) for i, (length, new) in enumerate(REQUESTS)}

    step(attention, cache, tables, earlier, *inputs, threads)
    output = step(attention, cache, tables, now, *inputs, threads)

    expected = [
        plain_attention(query[-new:], key, value, scale, window, soft_cap)
        for (_, new), query, key, value in zip(REQUESTS, *inputs, strict=True)
    ]
    torch.testing.assert_close(
        output, torch.cat(expected).to(dtype), atol=2e-5, rtol=2**-7 * (dtype != torch.float32)
    )


def test_attention_that_the_kernels_lack_is_refused():
    with pytest.raises(ValueError, match="alibi_slopes cannot run on the CPU"):
        PagedAttention(2, 64, 1.0, 2, alibi_slopes=[0.5, 0.25])
