"""Builds vLLM's API server in a gateway, which has no device and loads no weights."""

import logging
import threading
import traceback
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

from prometheus_client.metrics_core import Metric
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import init_parser_plugin
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app

from actors.engine import arguments as vllm_arguments
from actors.engine.fingerprint import fingerprint
from actors.engine.frontend.client import TASKS, ClusterLLM, RemoteCore, StreamOwner
from actors.engine.frontend.media import restrict_fetching
from actors.engine.logs import hide_client_text, without_message
from actors.engine.stats import vllm_metrics

logger = logging.getLogger("ray.serve")


class ApiServer:
    """vLLM's routes, tokenizer and output processing, over a `ClusterLLM`."""

    def __init__(self, model: str, flags: Sequence[str]) -> None:
        self._arguments = vllm_arguments.parse(model, flags)
        init_parser_plugin(self._arguments)
        self._config = _configure(AsyncEngineArgs.from_cli_args(self._arguments))
        self._thread_failed = False
        self._configured_length = self._config.model_config.max_model_len
        self.model = fingerprint(self._arguments)

    async def start(self, core: RemoteCore, cluster: StreamOwner) -> ASGIApp:
        restrict_fetching(self._arguments.allowed_media_domains or ())
        app = build_app(self._arguments, TASKS, self._config.model_config)
        engine = ClusterLLM(self._config, core, cluster)
        await init_app_state(engine, app.state, self._arguments, TASKS)
        # vLLM's error handler sets `should_exit` on this when its engine has died.
        app.state.server = SimpleNamespace(should_exit=False)
        self._engine = engine
        self._watch_threads()
        hide_client_text()

        async def app_with_private_logs(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await app(scope, receive, send)
            except Exception as error:
                # Starlette has already sent a 500, and re-raises so that the server logs the error.
                # Its message may quote the request, so only the traceback is logged.
                logger.warning("A request failed:\n%s", without_message(error))

        return app_with_private_logs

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

    def limit_length(self, max_model_len: int) -> None:
        """Workers fit `--max-model-len auto` to their memory, which a gateway cannot know."""
        self._config.model_config.max_model_len = min(self._configured_length, max_model_len)

    def collect(self) -> Iterator[Metric]:
        return vllm_metrics(engine=False)


def _configure(engine_args: AsyncEngineArgs) -> VllmConfig:
    model_config = engine_args.create_model_config()
    # vLLM would check the quantization against this node's device. Only the worker's matters.
    model_config.quantization = None
    config = VllmConfig(
        model_config=model_config,
        logging_config=engine_args.create_logging_config(),
        structured_outputs_config=engine_args.create_structured_outputs_config(),
        reasoning_config=engine_args.reasoning_config,
    )
    config.observability_config = engine_args.create_observability_config()
    config.scheduler_config.stream_interval = engine_args.stream_interval or 1
    # Any worker may get a request, so each must carry its media in full. Relies on vLLM doing that
    # when `_api_process_count` is over 1. At 1, it omits the media that it has sent before.
    config.parallel_config._api_process_count = 2
    return config
