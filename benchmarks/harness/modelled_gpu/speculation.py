"""Turns on vLLM's speculative decoding for a drafter that has no checkpoint."""

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.eagle.config import EagleSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

from benchmarks.harness.modelled_gpu.options import Speculation

METHOD = "modelled"


class ModelledDrafter(EagleSpeculatorConfig):
    """To the scheduler this is EAGLE: it reserves KV slots for drafts, and reads a token ahead."""

    @classmethod
    def default_model(cls, spec: SpeculativeConfig) -> str:
        return METHOD

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        spec.draft_model_config = spec.target_model_config
        spec.draft_parallel_config = spec.target_parallel_config


register_speculative_method(METHOD, ModelledDrafter)

_cpu_runner_lacks = VllmConfig._get_standalone_cpu_model_runner_unsupported_features


def _runner_lacks(config: VllmConfig) -> list[str]:
    drafter = config.speculative_config
    return [] if drafter and drafter.custom_method == METHOD else _cpu_runner_lacks(config)


# `vllm serve` validates its config again once the engine has started, and on this platform would
# hold the modelled GPU to what the CPU's model runner can do. Other configs are checked as before.
VllmConfig._get_standalone_cpu_model_runner_unsupported_features = _runner_lacks


def enable(config: VllmConfig, speculation: Speculation) -> None:
    """Adds what `--speculative-config` would. vLLM refuses that flag on a machine with no GPU."""
    config.speculative_config = SpeculativeConfig(
        method=METHOD,
        num_speculative_tokens=speculation.draft_tokens,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    # These are the two scheduler settings that `VllmConfig.__post_init__` derives from it.
    config._set_max_num_scheduled_tokens()
    config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()
