"""Builds vLLM's API server in a gateway, which has no device and loads no weights."""

import logging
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
    def __init__(self, model: str, flags: Sequence[str]) -> None:
        self._arguments = vllm_arguments.parse(model, flags)
        init_parser_plugin(self._arguments)
        self._config = _configure(AsyncEngineArgs.from_cli_args(self._arguments))
        self._longest = self._config.model_config.max_model_len
        self.model = fingerprint(self._arguments)

    async def start(self, core: RemoteCore, cluster: StreamOwner) -> ASGIApp:
        restrict_fetching(self._arguments.allowed_media_domains or ())
        app = build_app(self._arguments, TASKS, self._config.model_config)
        engine = ClusterLLM(self._config, core, cluster)
        await init_app_state(engine, app.state, self._arguments, TASKS)
        # vLLM's error handler sets `should_exit` on this when its engine has died.
        app.state.server = SimpleNamespace(should_exit=False)
        self._engine = engine
        hide_client_text()

        async def quietly(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await app(scope, receive, send)
            except Exception as error:
                # Starlette has answered already, and raises only so that the server may log it.
                logger.warning("A request failed:\n%s", without_message(error))

        return quietly

    @property
    def broken(self) -> bool:
        return bool(self._engine.errored)

    def limit_length(self, max_model_len: int) -> None:
        """Workers fit `--max-model-len auto` to their memory, which a gateway cannot know."""
        self._config.model_config.max_model_len = min(self._longest, max_model_len)

    def collect(self) -> Iterator[Metric]:
        return vllm_metrics(engine=False)


def _configure(engine_args: AsyncEngineArgs) -> VllmConfig:
    model_config = engine_args.create_model_config()
    # Checked against the device that will run it, which is the worker's business.
    model_config.quantization = None
    config = VllmConfig(
        model_config=model_config,
        logging_config=engine_args.create_logging_config(),
        structured_outputs_config=engine_args.create_structured_outputs_config(),
        reasoning_config=engine_args.reasoning_config,
    )
    config.observability_config = engine_args.create_observability_config()
    config.scheduler_config.stream_interval = engine_args.stream_interval or 1
    # With one API process, vLLM leaves out the media that it has sent before. With more, it keeps
    # its cache of processed media but sends each request whole, as a choice of workers requires.
    config.parallel_config._api_process_count = 2
    return config
