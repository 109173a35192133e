"""`python -m benchmarks.serve_llm RATE`: Ray Serve LLM beside Paceline, in the CPU head-to-head.

It needs an environment of its own, which docs/benchmarks.md describes.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import servers
from benchmarks.head_to_head import cpu
from cluster.config import DEFAULT_MODEL
from cluster.local_ray import LOOPBACK, local_ray


def _engine_options(flags: Sequence[str]) -> dict[str, Any]:
    """The flags in use here are switches and whole numbers."""
    words = (option.split() for option in " ".join(flags).split("--")[1:])
    return {name.replace("-", "_"): int(rest[0]) if rest else True for name, *rest in words}


@contextlib.contextmanager
def _serve_llm(replicas: int, flags: Sequence[str]) -> Iterator[str]:
    with local_ray():
        from ray import serve
        from ray.serve.llm import LLMConfig, build_openai_app

        # Ray counts two cores, and they are all that there is for every actor.
        unreserved = {"ray_actor_options": {"num_cpus": 0}}
        model = LLMConfig(
            model_loading_config={"model_id": DEFAULT_MODEL},
            accelerator_config={"kind": "cpu"},
            placement_group_config={"bundles": [{"CPU": 0.01}]},
            runtime_env={"env_vars": {"OMP_NUM_THREADS": "1"}},
            deployment_config=unreserved | {"num_replicas": replicas},
            engine_kwargs=_engine_options(flags) | {"distributed_executor_backend": "uni"},
            # By default it gathers tokens for 50 ms, which would count against its gaps.
            experimental_configs={"stream_batching_interval_ms": 0},
        )
        ingress = unreserved | {"num_replicas": 1, "autoscaling_config": None}
        port = servers.free_port()
        serve.start(http_options={"host": LOOPBACK, "port": port})
        serve.run(build_openai_app({"llm_configs": [model], "ingress_deployment_config": ingress}))
        yield f"http://{LOOPBACK}:{port}"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    cpu().at_one_rate(float(sys.argv[1]), _serve_llm).show("Ray Serve LLM")
