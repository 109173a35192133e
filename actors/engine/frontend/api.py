"""Builds vLLM's API server in a gateway, which has no device and loads no weights."""

import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_fastapi_instrumentator.middleware import PrometheusInstrumentatorMiddleware
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.config.multimodal import MultiModalConfig
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.pooling.utils import enable_scoring_api
from vllm.entrypoints.serve.middleware.x_request_id import XRequestIdMiddleware
from vllm.logger import configure_logging_from_args
from vllm.lora.request import LoRARequest
from vllm.v1.metrics.stats import IterationStats

from actors.api.generations import StreamOwner
from actors.api.listener import Listener
from actors.api.record import Sink
from actors.api.request_ids import with_request_ids
from actors.common.messages import EngineReady
from actors.config.settings import Limits, StartupError
from actors.engine import arguments as vllm_arguments
from actors.engine.adapter_files import source_of
from actors.engine.fingerprint import fingerprint
from actors.engine.frontend.cache_scope import keep_callers_apart
from actors.engine.frontend.client import ClusterLLM
from actors.engine.frontend.config import gateway_config
from actors.engine.frontend.listening import listen
from actors.engine.frontend.media import restrict_fetching
from actors.engine.frontend.model_routes import Cards, add_model_routes
from actors.engine.frontend.remote_core import RemoteCore
from actors.engine.frontend.token_cache import reuse_tokens
from actors.engine.frontend.tracing import send_span
from actors.engine.frontend.transcripts import with_transcripts
from actors.engine.logs import hide_client_text, without_message
from actors.engine.stats import gateway_metrics, vllm_collectors
from actors.engine.tasks import tasks_of
from actors.engine.voices import speaking_config

logger = logging.getLogger("ray.serve")

# Beside its memory budget, a gateway and its helper each cache preprocessed media, and the ids
# of messages, of up to these shares of it.
MEDIA_CACHE_SHARE, TOKEN_CACHE_SHARE = 0.25, 0.125


class ApiServer:
    """vLLM's routes, tokenizer and output processing, over a `ClusterLLM`."""

    def __init__(
        self,
        model: str,
        flags: Sequence[str],
        limits: Limits,
        memory_bytes: int,
        speech: bool = False,
    ) -> None:
        self._arguments = vllm_arguments.parse(model, flags)
        configure_logging_from_args(self._arguments)
        if faults := vllm_arguments.plugin_faults(self._arguments):
            raise StartupError(faults[0])
        self._config = gateway_config(self._arguments)
        self._limits = limits
        self._speaking: Any = speaking_config(self._arguments) if speech else None
        self.voices: list[str] = (
            sorted(self._speaking.talker_config.speaker_id) if self._speaking else []
        )
        self._token_cache_bytes = int(TOKEN_CACHE_SHARE * memory_bytes)
        media = self._config.model_config.multimodal_config
        if media and media.mm_processor_cache_gb == MultiModalConfig().mm_processor_cache_gb:
            # vLLM's default of 4 GiB takes no account of a container's limit.
            share_gb = MEDIA_CACHE_SHARE * memory_bytes / 2**30
            media.mm_processor_cache_gb = min(media.mm_processor_cache_gb, share_gb)
        self._thread_failed = False
        self._configured_length = self._config.model_config.max_model_len
        self.model = fingerprint(self._arguments)
        # Not the config's name for it, which is a folder's path when the Hub is offline.
        self.names: list[str] = self._arguments.served_model_name or [model]
        self._vllm_tasks = tasks_of(self._config.model_config)
        scores = enable_scoring_api(self._vllm_tasks, self._config.model_config)
        self.tasks = (*self._vllm_tasks, "score") if scores else self._vllm_tasks
        self.pools: bool = self._config.model_config.runner_type == "pooling"
        # vLLM would have an engine load these now. A worker loads each when it is first asked for.
        self._arguments.lora_modules = None
        self.hidden_metrics = ("vllm:",) if self._arguments.disable_log_stats else ()
        traced = self._config.observability_config.otlp_traces_endpoint is not None
        self.sinks: list[Sink] = [send_span] if traced else []

    async def start(self, core: RemoteCore, cluster: StreamOwner) -> ASGIApp:
        """The model's routes, with no middleware."""
        restrict_fetching()
        app = build_app(self._arguments, self._vllm_tasks, self._config.model_config)
        app.user_middleware, app.middleware_stack = [], None
        self._engine = ClusterLLM(self._config, core, cluster, self._limits)
        # The next model's engine will take these out of the process's registry.
        self._metrics = vllm_collectors()
        await init_app_state(self._engine, app.state, self._arguments, self._vllm_tasks)
        keep_callers_apart(self._engine)
        reuse_tokens(self._engine.renderer, self._token_cache_bytes)
        # vLLM's error handler sets `should_exit` on this when its engine has died.
        app.state.server = SimpleNamespace(should_exit=False)
        self._state = app.state
        self._watch_threads()
        hide_client_text()
        return _with_private_logs(with_transcripts(app) if self.voices else app)

    def silent_tokens(self) -> set[int]:
        """Those with which an answer ends, or turns to a tool. Call it after `start`."""
        model, tokenizer = self._config.model_config, self._engine.renderer.tokenizer
        ends = model.try_get_generation_config().get("eos_token_id") or []
        ends = [self._speaking.im_end_token_id, *([ends] if isinstance(ends, int) else ends)]
        return {*ends, tokenizer.eos_token_id, tokenizer.get_added_vocab().get("<tool_call>", -1)}

    def front(self, door: Callable[[ASGIApp], ASGIApp], cards: Cards) -> ASGIApp:
        """vLLM's middleware around `door`, and behind that the routes that are no one model's."""
        app = build_app(self._arguments, ("generate",), self._config.model_config)
        app.state = self._state
        add_model_routes(app, cards)
        # Its HTTP metrics would cost time for each token, and it gives ids only when asked to.
        unused = PrometheusInstrumentatorMiddleware, XRequestIdMiddleware
        kept = [middleware for middleware in app.user_middleware if middleware.cls not in unused]
        app.user_middleware, app.middleware_stack = [*kept, Middleware(door)], None
        return with_request_ids(_with_private_logs(app))

    @property
    def adapters(self) -> dict[str, LoRARequest]:
        adapters: dict[str, LoRARequest] = self._state.openai_serving_models.lora_requests
        return adapters

    def set_adapters(self, adapters: Mapping[str, LoRARequest]) -> None:
        """Relies on vLLM's routes looking a name up in this dictionary for each request."""
        self.adapters.clear()
        self.adapters.update(adapters)

    async def cards(self) -> list[dict[str, Any]]:
        """Its entries in /v1/models."""
        cards = (await self._state.openai_serving_models.show_available_models()).data
        for card in cards:
            if card.id in self.adapters:
                card.root = source_of(self.adapters[card.id])
        return [card.model_dump() for card in cards]

    def listen(self, app: ASGIApp, host: str, port: int | None, drain_s: float) -> Listener | None:
        return listen(app, self._arguments, host, port, drain_s)

    def record_metrics(self, iteration_stats: IterationStats) -> None:
        self._engine.logger_manager.record(scheduler_stats=None, iteration_stats=iteration_stats)

    def record_metrics_with(self, recorder: object) -> None:
        """Relies on vLLM's output handler finding its stat logger in `_logger_ref`."""
        self._engine._logger_ref[0] = recorder

    @property
    def broken(self) -> bool:
        """Whether a background task or thread of vLLM's has died, so that streams could hang.

        `errored` covers the only such task, the output handler.
        """
        return self._engine.errored or self._thread_failed

    def _watch_threads(self) -> None:
        """Ray's threads share this process, and are left to Ray."""
        previous_hook = threading.excepthook

        def hook(failure: threading.ExceptHookArgs) -> None:
            frames = traceback.walk_tb(failure.exc_traceback)
            if any(frame.f_globals.get("__name__", "").startswith("vllm.") for frame, _ in frames):
                self._thread_failed = True
                trace = without_message(failure.exc_value or failure.exc_type())
                logger.error("A thread of vLLM's failed:\n%s", trace)
            else:
                previous_hook(failure)

        threading.excepthook = hook

    def follow(self, engines: Sequence[EngineReady]) -> None:
        """Takes from the workers what depends on their devices, which a gateway cannot see."""
        model = self._config.model_config
        model.max_model_len = min(self._configured_length, max(e.max_model_len for e in engines))
        # Workers that differ get media in float32, which loses nothing for any of them.
        dtype, *others = {engine.dtype for engine in engines}
        model.dtype = torch.float32 if others else getattr(torch, dtype)
        # vLLM refuses a larger item by this figure. An engine would keep it waiting for ever.
        if media_tokens := min(engine.media_tokens for engine in engines):
            self._engine.input_processor.mm_encoder_cache_size = media_tokens

    def collect(self, waiting: int) -> Iterator[Metric]:
        """`waiting` requests have no replica yet. They add to those that wait in the engines."""
        model_name = self._config.model_config.served_model_name
        yield from gateway_metrics(self._metrics, model_name)
        labels = {"model_name": model_name, "engine": "0"}
        for name, more in ("", {}), ("_by_reason", {"reason": "capacity"}):
            family = GaugeMetricFamily(
                f"vllm:num_requests_waiting{name}",
                "Requests that wait for a replica, or on one.",
                labels=[*labels, *more],
            )
            family.add_metric([*labels.values(), *more.values()], waiting)
            yield family


def _with_private_logs(app: ASGIApp) -> ASGIApp:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception as error:
            # Starlette has already sent a 500, and re-raises so that the server logs the error.
            # Its message may quote the request, so only the traceback is logged.
            logger.warning("A request failed:\n%s", without_message(error))

    return wrapped
