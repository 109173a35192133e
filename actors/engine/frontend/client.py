"""vLLM's `AsyncLLM`, which weighs and checks each prompt before the cluster gets it."""

import weakref
from collections.abc import AsyncGenerator, Iterable
from types import SimpleNamespace
from typing import Any

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.engine import async_llm

from actors.api.caller import CALLER
from actors.api.generations import StreamOwner
from actors.config.settings import Limits
from actors.engine.frontend import costs
from actors.engine.frontend.grammars import GrammarCheck
from actors.engine.frontend.remote_core import RemoteCore, api_error
from actors.engine.frontend.transfers import refuse_transfers
from actors.engine.patching import replaced
from actors.engine.tasks import tasks_of


class ClusterLLM(async_llm.AsyncLLM):
    """What vLLM's API server calls its engine. Every route goes through `add_request`."""

    def __init__(
        self, config: VllmConfig, core: RemoteCore, cluster: StreamOwner, limits: Limits
    ) -> None:
        self._cluster = cluster
        self._grammars = GrammarCheck(limits, config.structured_outputs_config.backend)
        core.vocabulary = config.model_config.get_vocab_size()
        core.state_bytes = 4 * config.model_config.get_hidden_size()
        core.tasks = tasks_of(config.model_config)
        # Relies on the constructor starting its engine through this one call, and no other way.
        factory = SimpleNamespace(make_async_mp_client=lambda **_: core)
        with replaced(async_llm, "EngineCoreClient", factory):
            super().__init__(config, executor_class=None, log_stats=True, log_requests=False)
        costs.charge_for_tokenizing(self.renderer)

    def generate(
        self, prompt: Any, sampling_params: Any, request_id: str, **kwargs: Any
    ) -> AsyncGenerator[Any, None]:
        _weigh(prompt, sampling_params, request_id)
        return super().generate(prompt, sampling_params, request_id, **kwargs)

    def encode(
        self, prompt: Any, pooling_params: Any, request_id: str, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[Any, None]:
        _weigh(prompt, pooling_params, request_id)
        return super().encode(prompt, pooling_params, request_id, *args, **kwargs)

    async def add_request(
        self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        caller = CALLER.get()
        costs.release(caller, caller.media_bytes)
        caller.media_bytes = 0
        try:
            if isinstance(params, SamplingParams):
                refuse_transfers(params)
                await self._grammars.refuse_if_costly(params)
            else:
                costs.charge(caller, costs.POOLED_BYTES, "its results")
            outputs = await super().add_request(request_id, prompt, params, *args, **kwargs)
            # Beam search adds thousands of prompts, one after another, for a single request.
            weakref.finalize(outputs, costs.release, caller, self.engine_core.charged_bytes)
            return outputs
        except Exception as error:
            # vLLM would report this inside a 200 stream. `HttpApp` makes it the response's status.
            caller.error = caller.error or api_error(error)
            raise
        finally:
            self.engine_core.first_choice, self.engine_core.charged_bytes = None, 0

    async def abort(self, request_id: str | Iterable[str], internal: bool = False) -> None:
        """As vLLM's own, except that the streams count as cancelled: their client has left.

        An id that is not `internal` comes from a client's X-Request-Id, and may be another tenant's
        too, so it is ignored. Relies on `generate` and `encode` aborting their own when cancelled.
        """
        if not internal:
            return
        request_ids = [request_id] if isinstance(request_id, str) else request_id
        for job_id in self.output_processor.abort_requests(request_ids, internal):
            self._cluster.stop(job_id, cancelled=True)


def _weigh(prompt: dict[str, Any], params: Any, request_id: str) -> None:
    """Adds a prompt to its request's weight, which the first stream then takes to admission.

    Relies on each route making the generators of all its prompts before it starts one, and on beam
    search alone using one set of parameters with `detokenize` off for several engine requests.
    """
    prompts = CALLER.get().prompts
    if id(params) in prompts.searches:
        prompts.beams.add(request_id)
        return
    if isinstance(params, SamplingParams) and not params.detokenize:
        prompts.searches[id(params)] = params
    prompts.tokens += len(prompt.get("decoder_prompt", prompt).get("prompt_token_ids", ()))
