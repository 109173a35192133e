"""The two collectives that data-parallel ranks need and vLLM's CPU communicator lacks.

Gloo takes only equal parts, so both are made of one sum over all the ranks' rows.
"""

from typing import Any

import torch
from torch import Tensor


def all_gatherv(
    communicator: Any, rows: Tensor | list[Tensor], dim: int, sizes: list[int]
) -> Tensor | list[Tensor]:
    if isinstance(rows, list):
        return [all_gatherv(communicator, each, dim, sizes) for each in rows]
    whole = rows.new_zeros(sum(sizes), *rows.shape[1:])
    whole.split(sizes, dim)[communicator.rank_in_group].copy_(rows)
    torch.distributed.all_reduce(whole, group=communicator.device_group)
    return whole


def reduce_scatterv(communicator: Any, rows: Tensor, dim: int, sizes: list[int]) -> Tensor:
    torch.distributed.all_reduce(whole := rows.clone(), group=communicator.device_group)
    return whole.split(sizes, dim)[communicator.rank_in_group]
