"""`python -m benchmarks.serve_llm`: Ray Serve LLM as the peer in the CPU head-to-head.

It needs an environment of its own, which benchmarks/README.md describes.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from vllm import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from benchmarks.harness import servers
from benchmarks.harness.arena import Arena
from benchmarks.harness.forecast import vllm_flags
from benchmarks.harness.results import Results
from benchmarks.head_to_head import cpu
from cluster.launch.private_ray import LOOPBACK, private_ray
from scheduler.simulation.peers.routed import Routed


def _engine_options(flags: Sequence[str]) -> dict[str, Any]:
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    given, defaults = vars(parser.parse_args(list(flags))), vars(parser.parse_args([]))
    return {name: value for name, value in given.items() if value != defaults[name]}


@contextlib.contextmanager
def _serve_llm(arena: Arena, peer: Routed) -> Iterator[str]:
    engine = _engine_options([*arena.flags, *vllm_flags(peer)])
    with private_ray():
        from ray import serve
        from ray.llm._internal.serve.engines.vllm import vllm_models
        from ray.serve.llm import LLMConfig, build_openai_app
        from ray.serve.llm.deployment import LLMServer

        class InProcessServer(LLMServer):
            """On a CPU, Serve LLM insists on worker processes. Those all bind to the first core,
            and their engines spin on the other, so it gets the same executor as everyone else."""

            async def __init__(self, *args: Any, **options: Any) -> None:  # type: ignore[misc]
                vllm_models.EXECUTOR_BACKEND_MP = "uni"
                await super().__init__(*args, **options)

        # Ray counts two cores, and they are all that there is for every actor.
        lean = {"ray_actor_options": {"num_cpus": 0}, "logging_config": {"log_level": "WARNING"}}
        model = LLMConfig(
            model_loading_config={"model_id": arena.model},
            accelerator_config={"kind": "cpu"},
            placement_group_config={"bundles": [{"CPU": 0.01}]},
            runtime_env={"env_vars": {"OMP_NUM_THREADS": "1"}},
            deployment_config=lean | {"num_replicas": arena.replicas},
            engine_kwargs=engine,
            server_cls=InProcessServer,
            # By default it gathers tokens for 50 ms, which would count against its gaps.
            experimental_configs={"stream_batching_interval_ms": 0},
        )
        ingress = lean | {"num_replicas": 1, "autoscaling_config": None}
        port = servers.free_port()
        serve.start(http_options={"host": LOOPBACK, "port": port})
        serve.run(build_openai_app({"llm_configs": [model], "ingress_deployment_config": ingress}))
        yield f"http://{LOOPBACK}:{port}"


if __name__ == "__main__":
    arena = cpu()
    goodput = arena.goodput(functools.partial(_serve_llm, arena), ["two-choices"])
    Results({"cpu-goodput": goodput.case}, arena.notes).show("Ray Serve LLM")
