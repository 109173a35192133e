"""`python -m tests.actors.engine.cuda.describe FOLDER` writes the GPU side's configs as JSON.

It needs a process of its own, because vLLM chooses its platform once.
"""

import dataclasses
import json
import os
import sys
import traceback
from pathlib import Path

from tests.actors.engine.cuda.machine import Machine
from tests.actors.engine.cuda.models import DEPLOYMENTS, SPREAD_MODEL, SPREADS


def flatten(value, path=""):
    """Every setting in a config, as text, by its dotted path."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        parts = (
            vars(value)
            if hasattr(value, "__dict__")
            else {f.name: getattr(value, f.name) for f in fields}
        )
    elif hasattr(value, "to_diff_dict"):  # A config of transformers'.
        parts = value.to_dict()
    elif isinstance(value, dict) and value:
        parts = value
    else:
        plain = type(value).__repr__ is not object.__repr__
        text = repr(sorted(value)) if isinstance(value, set) else repr(value)
        return {path: text if plain else type(value).__name__}
    return {
        leaf: text
        for name, part in parts.items()
        # A speculative config refers back to the configs beside it.
        if name not in ("target_model_config", "target_parallel_config")
        for leaf, text in flatten(part, f"{path}.{name}".lstrip(".")).items()
    }


def stock_config(model, flags):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    parsed.model = model
    engine_args = AsyncEngineArgs.from_cli_args(parsed)
    return engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)


def describe(machine, model, deployment):
    from actors.config.layout import Layout
    from actors.engine import arguments
    from actors.engine.core import startup
    from actors.engine.frontend.config import gateway_config
    from scheduler.worker.sizing import chunk_size_for

    flags = deployment.flags
    machine.insert(deployment.card)
    # Ray shows a worker only the GPUs that it reserved.
    reserved = range(4, 4 + Layout.of(flags).devices)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, reserved))
    asked = arguments.parse(model, flags), chunk_size_for(machine.memory_bytes)
    worker = startup.configure(*asked)
    configs = {"worker": flatten(worker), "stock": flatten(stock_config(model, flags))}
    if worker.kv_transfer_config is None and worker.cache_config.enable_prefix_caching:
        configs["with_host_cache"] = flatten(startup.configure(*asked, host_cache_bytes=10**11))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return configs | {"gateway": flatten(gateway_config(arguments.parse(model, flags)))}


def describe_spread(machine, model, flags):
    """The config of each engine of a replica, and `vllm serve`'s on its first node."""
    from actors.config.layout import Layout
    from actors.config.settings import EngineSettings
    from actors.engine import arguments
    from actors.engine.core import startup
    from actors.engine.frontend.config import gateway_config
    from actors.worker.launch import engines_of

    machine.insert("h100")
    gpus = Layout.of(flags).node_devices
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    replica = EngineSettings(model, flags, None, gpus, 1, None, True, None)
    engines = []
    for own in engines_of(replica, "127.0.0.2", 1234):
        config = startup.configure(arguments.parse(model, own.vllm_args), 8192, place=own.place)
        derived = "world_size_across_dp", "local_world_size", "node_rank_within_dp"
        parallel = {
            f"parallel_config.{n}": repr(getattr(config.parallel_config, n)) for n in derived
        }
        engines.append({"config": flatten(config), "derived": parallel})
    stock = flatten(stock_config(model, flags))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    gateway_config(arguments.parse(model, flags))
    return {"engines": engines, "stock": stock}


def main(root):
    machine = Machine()
    from vllm.model_executor.models import registry

    # As on the CPU platform. A child process would also find no GPU.
    registry._run_in_subprocess = lambda inspect: inspect()
    described = {}
    for name, deployment in DEPLOYMENTS.items():
        try:
            described[name] = describe(machine, str(root / name), deployment)
        except Exception:
            described[name] = {"error": traceback.format_exc()}
    (root / "configs.json").write_text(json.dumps(described))
    spreads = {s: describe_spread(machine, str(root / SPREAD_MODEL), s.split()) for s in SPREADS}
    (root / "spreads.json").write_text(json.dumps(spreads))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
