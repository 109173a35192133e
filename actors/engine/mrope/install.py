"""Puts a token-major state where a vLLM model runner would put its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from actors.engine.mrope.state import MropeModel, TokenMajorState
from actors.engine.patching import replaced


@contextmanager
def replacing_rope_state(
    runner: Any, model_states: ModuleType, state_class: type[TokenMajorState]
) -> Iterator[None]:
    """Inside this block, `runner` loads its model with a `state_class` in place of vLLM's table.

    Relies on `model_states.DefaultModelState` calling its module's `get_rope_state`, and handing
    the result to the video pruner.
    """

    def make_state(
        model_config: Any,
        model: MropeModel,
        max_num_reqs: int,
        max_num_tokens: int,
        max_model_len: int,
        device: torch.device,
    ) -> TokenMajorState:
        _check_text_positions(model)
        state = state_class(model_config.mrope_num_dims, max_num_reqs, max_num_tokens, device)
        _release_on_removal(runner.req_states, state)
        return state

    with replaced(model_states, "get_rope_state", make_state):
        yield


def _check_text_positions(model: MropeModel) -> None:
    """Text-only requests store nothing, which is right only if text is at its token indices."""
    tokens = [0] * 8
    positions, delta = model.get_mrope_input_positions(tokens, [])
    if delta or not (positions == torch.arange(len(tokens))).all():
        raise ValueError(
            "Token-major M-RoPE does not work with a model whose text positions are not its token "
            "indices. Pass --no-token-major-mrope."
        )


def _release_on_removal(requests: Any, state: TokenMajorState) -> None:
    """Frees a request's positions when it finishes or is preempted.

    vLLM does not tell its rope state of either. Relies on the runner calling
    `req_states.remove_request` for both, and on that returning the request's slot.
    """
    remove_request = requests.remove_request

    def remove_and_release(request_id: str) -> int | None:
        slot = remove_request(request_id)
        if slot is not None:
            state.release(slot)
        return slot

    requests.remove_request = remove_and_release
