"""The part in each rank: it copies one layer's outputs for the rows that the scheduler names.

Relies on the model giving that layer as it would to an EAGLE-3 drafter, on the runner calling the
model through `__call__`, and on `execute_model_state` holding the batch until it is sampled.
"""

from typing import Any, NamedTuple

import torch


class Piece(NamedTuple):
    """The states and the positions of some of a prompt's tokens, from `start` on."""

    start: int
    states: torch.Tensor
    positions: torch.Tensor


class Wanted(NamedTuple):
    request_id: str
    start: int
    tokens: int
    row: int
    """Where they begin in the request's chunk."""


class Tap:
    """Holds the last pass's states at one fixed address, which a CUDA graph can write to too."""

    def __init__(self, worker: Any, layer: int) -> None:
        self._runner = runner = worker.model_runner
        config = worker.vllm_config
        rows = config.scheduler_config.max_num_batched_tokens
        rows = max(rows, config.compilation_config.max_cudagraph_capture_size or 0)
        width, dtype = config.model_config.get_hidden_size(), config.model_config.dtype
        self._states = torch.zeros(rows, width, dtype=dtype, device=worker.device)
        self._positions = torch.zeros(3, rows, dtype=torch.int64, device=worker.device)
        self._pieces: dict[str, list[Piece]] = {}
        model = runner.get_model()
        model.set_aux_hidden_state_layers((layer,))
        model.register_forward_hook(self._keep, with_kwargs=True)
        model._compiled_call_impl = None  # The CPU platform's shortcut past hooks.
        if worker.rank == 0:
            self._execute, runner.execute_model = runner.execute_model, self._execute_and_copy

    def take(self, request_id: str) -> list[Piece]:
        """Call it after the request's first token, by when the device has made every copy."""
        return self._pieces.pop(request_id, [])

    def _keep(self, _model: Any, _args: Any, inputs: dict[str, Any], output: Any) -> torch.Tensor:
        hidden, (states,) = output
        self._states[: len(states)] = states
        self._positions[:, : len(states)] = inputs["positions"]
        return hidden

    def _execute_and_copy(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._execute(step, *args, **kwargs)
        if self._pieces:
            for request_id in step.finished_req_ids:
                self._pieces.pop(request_id, None)
        for request_id, start, tokens, row in getattr(step, "wanted_states", ()):
            batch = self._runner.execute_model_state.input_batch
            row += int(batch.query_start_loc_np[batch.req_ids.index(request_id)])
            states, positions = self._states[row:][:tokens], self._positions[:, row:][:, :tokens]
            copies = (own.to("cpu", non_blocking=True, copy=True) for own in (states, positions))
            # After a preemption, the same rows come again.
            earlier = [piece for piece in self._pieces.get(request_id, ()) if piece.start < start]
            self._pieces[request_id] = [*earlier, Piece(start, *copies)]
        return result


def install(worker: Any, layer: int) -> None:
    worker.paceline_tap = Tap(worker, layer)


def take(worker: Any, request_id: str) -> list[Piece]:
    pieces: list[Piece] = worker.paceline_tap.take(request_id)
    return pieces
