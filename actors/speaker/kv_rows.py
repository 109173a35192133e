"""The talker's KV cache: one pool of rows, of which each stream has any that were free."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

ATTENTION = "paceline_grouped"


class KVRows:
    """Holds the pool. To transformers' layers it is a cache, of the batch that was last chosen."""

    def __init__(self, config: Any, most_bytes: int, like: torch.Tensor) -> None:
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        layers, heads = config.num_hidden_layers, config.num_key_value_heads
        self.total = most_bytes // (2 * layers * heads * width * like.element_size())
        self._keys, self._values = like.new_zeros(2, layers, self.total, heads, width)
        self._free = torch.arange(self.total, device=like.device)

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> torch.Tensor:
        rows, self._free = self._free[:count].clone(), self._free[count:]
        return rows

    def give_back(self, rows: torch.Tensor) -> None:
        self._free = torch.cat([rows, self._free])

    def choose(self, contexts: Sequence[torch.Tensor], new: int) -> torch.Tensor:
        """Each stream's rows, of which the next pass writes the last `new`. Returns its mask."""
        rows = pad_sequence(list(contexts), True, -1, padding_side="left")
        # A short context is padded with its own last row, so that no stream reads another's.
        self._rows = torch.where(rows < 0, rows[:, -1:], rows)
        columns = torch.arange(rows.shape[1], device=rows.device)
        return (rows >= 0)[:, None, None] & (columns <= columns[-new:, None])

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, **_: Any
    ) -> tuple[torch.Tensor, ...]:
        pools, written = (self._keys[layer], self._values[layer]), self._rows[:, -keys.shape[2] :]
        for pool, new in zip(pools, (keys, values), strict=True):
            pool[written] = new.transpose(1, 2)
        return tuple(pool[self._rows].transpose(1, 2) for pool in pools)


def _attend(
    _module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    scaling: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Heads that share keys become more queries. Given a mask, transformers would copy the keys."""
    batch, heads, _, width = query.shape
    folded = query.reshape(batch, key.shape[1], -1, width)
    mask = mask.repeat(1, 1, heads // key.shape[1], 1)
    output = scaled_dot_product_attention(folded, key, value, mask, scale=scaling)
    return output.reshape(query.shape).transpose(1, 2), None


AttentionInterface.register(ATTENTION, _attend)
