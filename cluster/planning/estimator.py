"""A model's step times and KV cache on a real GPU, as NVIDIA's aiconfigurator-core estimates them.

The estimator adds up kernels that NVIDIA timed under vLLM. It is an optional extra, and is imported
only when a profile is asked for. Its answers are tabulated once, which makes a simulated step ten
times cheaper and lets the profile travel to processes that never load the estimator.
"""

import functools
import importlib.metadata
import re
from dataclasses import replace
from typing import Any

from cluster.planning.checkpoint import Checkpoint, EstimatorError, cause_of, nearest
from cluster.planning.exchanges import Exchanges
from cluster.planning.flags import FIT_CONTEXT, EngineFlags
from scheduler.simulation.curve import LockstepCurve, Surface, TabulatedCurve
from scheduler.simulation.workload import Profile
from scheduler.worker.sizing import GB, chunk_size_for

# The GPUs on which vLLM's kernels were timed: the name in a fleet, and the estimator's own.
GPUS = {
    "a100": "a100_sxm",
    "h100": "h100_sxm",
    "h200": "h200_sxm",
    "b200": "b200_sxm",
    "b300": "b300_sxm",
    "gb200": "gb200",
    "gb300": "gb300",
    "l40s": "l40s",
    "rtx-pro-6000": "rtx_pro_6000_server",
    "b60": "b60",
}
# vLLM sizes an extensible KV cache, the default on CUDA, from the memory that is free after warmup.
# It keeps back a margin: this share of the activations' peak, and at least this many bytes.
MARGIN_OF_ACTIVATIONS = 0.75
LEAST_MARGIN_BYTES = 2**30
# The default --gpu-memory-utilization of a cache that is not extensible. Otherwise it is 1.
FIXED_CACHE_UTILIZATION = 0.92


def _spaced(last: int, per_doubling: int) -> list[int]:
    steps = (last.bit_length() - 1) * per_doubling
    return sorted({round(2 ** (step / per_doubling)) for step in range(steps + 1)})


# Where the estimator is sampled. Tokens are dense, because kernels change with the batch's size.
_TOKENS = _spaced(16_384, 4)
_DECODES = _spaced(1024, 4)
_LENGTHS = 1, *(length for length in _spaced(131_072, 1) if length >= 128)


class UntimedExpertsError(EstimatorError):
    """The model's experts were not timed on that GPU, or not when split in that way."""


@functools.cache
def estimated_profile(
    model: str, gpu: str, flags: EngineFlags, chunk_size: int | None = None
) -> Profile:
    """One replica of `model`, a bundled name or a local folder, on GPUs of that kind."""
    try:
        return Estimator(model, gpu, flags, chunk_size).profile()
    except UntimedExpertsError:
        # On some GPUs, experts were timed only whole, as under --enable-expert-parallel.
        ranks = flags.layout.ranks
        whole = replace(flags, enable_expert_parallel=True, data_parallel_size=ranks)
        return Estimator(model, gpu, whole, chunk_size).profile()


class Estimator:
    """aiconfigurator-core, set up for one model and its flags on one replica's GPUs."""

    def __init__(
        self, model: str, gpu: str, flags: EngineFlags, chunk_size: int | None = None
    ) -> None:
        self._checkpoint, self.gpu, self._flags = Checkpoint(model), gpu_named(gpu), flags
        from aiconfigurator_core.sdk import RustForwardPassPerfModel, perf_database

        self._system, self._layout = GPUS[self.gpu], flags.layout
        self._version = perf_database.get_latest_database_version(self._system, "vllm")
        system = perf_database.load_system_spec(self._system)
        self._memory_bytes, self._node = system["gpu"]["mem_capacity"], system["node"]
        # vLLM's default for a server.
        large = self._memory_bytes >= 70 * 2**30 and self.gpu != "a100"
        self.max_sequences = flags.max_num_seqs or (1024 if large else 256)
        chunk_size = chunk_size or chunk_size_for(self._memory_bytes)
        self._step_tokens = flags.max_num_batched_tokens or chunk_size + self.max_sequences
        self.chunk_size = min(chunk_size, self._step_tokens)
        self.max_sequences = min(self.max_sequences, self._step_tokens)
        self._cache_type = self._checkpoint.cache_type(flags, self.gpu)
        self._weight_type = self._checkpoint.weight_type(flags)
        if self._layout.ranks > 1 and not self._checkpoint.has_experts:
            raise EstimatorError(f"{model} has no experts, so leave --enable-expert-parallel out.")
        try:
            self._parallel = self._sizes(flags.tensor_parallel_size, self._layout.ranks)
            self._exchanges = Exchanges(
                *(self._layout, self._kernels, flags.tensor_parallel_size),
                *(self._node, self._checkpoint.sizes),
            )
            self._engine = RustForwardPassPerfModel.from_native(
                {
                    "schema_version": 1,
                    "model_name": self._checkpoint.name,
                    "system_name": self._system,
                    "backend": "vllm",
                    "backend_version": self._version,
                    "kv_cache_dtype": self._cache_type,
                    "weight_dtype": self._weight_type,
                    "moe_dtype": self._weight_type,
                    "extra": {},
                    **self._parallel,
                }
            )
        except Exception as error:
            raise self._unsupported(error) from None

    def __str__(self) -> str:
        return f"{self._checkpoint.name} on {self._layout.devices} {self.gpu}"

    def _sizes(self, tensor_size: int, ranks: int) -> dict[str, int]:
        sizes = {"tp_size": tensor_size, "pp_size": self._flags.pipeline_parallel_size}
        if self._checkpoint.has_experts:
            whole = tensor_size * ranks if self._flags.enable_expert_parallel else 1
            sizes |= {"moe_tp_size": tensor_size * ranks // whole, "moe_ep_size": whole}
        return sizes | {"attention_dp_size": ranks}

    def _kernels(self, tensor_size: int, ranks: int) -> Any:
        from aiconfigurator_core.sdk.engine import EngineHandle

        return EngineHandle.compile(
            *(self._checkpoint.name, self._system, "vllm"),
            backend_version=self._version,
            kvcache_quant_mode=self._cache_type,
            gemm_quant_mode=self._weight_type,
            moe_quant_mode=self._weight_type,
            **self._sizes(tensor_size, ranks),
        )

    def profile(self) -> Profile:
        flags = self._flags
        source = (
            f"estimated by aiconfigurator-core {importlib.metadata.version('aiconfigurator-core')} "
            f"from kernels that NVIDIA timed on that GPU under vLLM {self._version}"
        )
        if flags.enable_expert_parallel and "moe_ep_size" in self._parallel:
            source += ", with --enable-expert-parallel"
        if self._exchanges.nodes > 1:
            source += ". The exchange between nodes is worked out from their network's bandwidth"
        blocks = flags.num_gpu_blocks_override or self.kv_tokens() // flags.block_size
        context = flags.max_model_len or self._checkpoint.context_tokens
        if context == FIT_CONTEXT:
            context = min(self._checkpoint.context_tokens, blocks * flags.block_size)
        link_bytes_per_ms = self._node["inter_node_bw"] / 1000 * self._layout.rank_devices
        return Profile(
            name=self.gpu,
            total_blocks=blocks,
            step_time=self.curve(),
            chunk_size=self.chunk_size,
            block_size=flags.block_size,
            max_sequences=self.max_sequences,
            max_model_len=context,
            token_bytes=self.token_bytes(),
            ranks=self._layout.ranks,
            transfer_token_ms=self.token_bytes() / link_bytes_per_ms,
            source=source,
        )

    @functools.cached_property
    def _memory(self) -> dict[str, Any]:
        from aiconfigurator_core.sdk.memory import KVCacheEstimator

        try:
            memory: dict[str, Any] = KVCacheEstimator.from_request(
                self._checkpoint.name,
                self._system,
                "vllm",
                self._version,
                max_num_tokens=self._step_tokens,
                max_batch_size=self.max_sequences,
                kvcache_quant_mode=self._cache_type,
                gemm_quant_mode=self._weight_type,
                moe_quant_mode=self._weight_type,
                **self._parallel,
            ).breakdown
        except Exception as error:
            raise self._unsupported(error) from None
        return memory

    def token_bytes(self) -> float:
        """On all of a rank's GPUs, from how many tokens a large cache holds."""
        tokens = self._memory["tokens_from_kv_bytes"](100 * GB * self._checkpoint.cache_scale)
        return float(self._flags.tensor_parallel_size * 100 * GB / tokens)

    def kv_tokens(self) -> int:
        memory = self._memory
        cache_bytes = self._flags.kv_cache_memory_bytes or (
            self._usable_bytes(memory["activations_bytes"]) - memory["non_kv_bytes"]
        )
        # The estimator gives each stage of a pipeline the cache of all the layers.
        scale = self._checkpoint.cache_scale * self._flags.pipeline_parallel_size
        tokens = int(memory["tokens_from_kv_bytes"](cache_bytes * scale))
        if tokens < self._flags.block_size or (
            cache_bytes + memory["weights_bytes"] > self._memory_bytes
        ):
            raise EstimatorError(
                f"{self._checkpoint.name} does not fit on {self._layout.devices} "
                f"{self.gpu} ({self._memory_bytes / GB:.0f} GB a GPU): {self._remedy()}"
            )
        return tokens

    def _usable_bytes(self, activations_bytes: float) -> float:
        """What vLLM lets the weights, the activations and the cache take on each GPU."""
        share = self._flags.gpu_memory_utilization
        if not self._flags.enable_extensible_kv_cache or self.gpu == "b60":
            return float(self._memory_bytes * (share or FIXED_CACHE_UTILIZATION))
        margin_bytes = max(LEAST_MARGIN_BYTES, MARGIN_OF_ACTIVATIONS * activations_bytes)
        return float(min(self._memory_bytes * (share or 1), self._memory_bytes - margin_bytes))

    def _remedy(self) -> str:
        if cache_bytes := self._flags.kv_cache_memory_bytes:
            return f"--kv-cache-memory-bytes {cache_bytes} gives it no usable KV cache. Change it."
        share = " or --gpu-memory-utilization" if self._flags.gpu_memory_utilization else ""
        return (
            f"it leaves no room for a KV cache. Raise --tensor-parallel-size{share}, "
            "or choose a larger GPU or a quantized model."
        )

    def step_ms(
        self, tokens: int = 0, start: int = 0, decodes: int = 0, context: int = 1, chunks: int = 1
    ) -> float:
        """A step of `tokens` in equal `chunks` from `start`, and decodes of `context` each.

        Of ranks that step together, it is only one rank's own time.
        """
        step = {
            "num_prefill_requests": chunks if tokens else 0,
            "sum_prefill_tokens": tokens,
            "sum_prefill_kv_tokens": start * chunks,
            "num_decode_requests": decodes,
            "sum_decode_kv_tokens": decodes * context,
        }
        try:
            step_ms: float = self._engine.estimate_forward_pass_time_ms(
                [{"version": 1, "scheduled_requests": step}] * self._layout.ranks
            )
            if self._layout.ranks > 1:
                return max(step_ms - sum(self._exchanges.estimated_ms(tokens + decodes)), 0.0)
            return step_ms + self._exchanges.correction_ms(tokens + decodes)
        except Exception as error:
            raise self._unsupported(error) from None

    def curve(self) -> TabulatedCurve | LockstepCurve:
        own, ranks = self._table(), self._layout.ranks
        if ranks == 1:
            return own
        totals = [ranks * tokens for tokens in _TOKENS]
        shared_ms = self._exchanges.shared_ms
        return LockstepCurve(own, Surface.of(lambda n, _: shared_ms(n // ranks), totals, (0, 1)))

    def _table(self) -> TabulatedCurve:
        step_ms = self.step_ms

        def prefix_ms(tokens: int, start: int) -> float:
            if start >= 0:
                return step_ms(tokens, start, 1) - step_ms(tokens, 0, 1)
            return step_ms(tokens, 0, 1, chunks=max(tokens // 32, 1)) - step_ms(tokens, 0, 1)

        def context_ms(decodes: int, context: int) -> float:
            return step_ms(1, 0, decodes, context) - step_ms(1, 0, decodes)

        return TabulatedCurve(
            decode=Surface.of(lambda n, context: step_ms(0, 0, n, context), _DECODES, _LENGTHS),
            tokens=Surface.of(lambda tokens, n: step_ms(tokens, 0, n), _TOKENS, [0, *_DECODES]),
            prefix=Surface.of(prefix_ms, _spaced(16_384, 1), [-1, 0, *_LENGTHS]),
            context=Surface.of(context_ms, _DECODES, _LENGTHS),
            chunk_size=self.chunk_size,
        )

    def _unsupported(self, error: Exception) -> EstimatorError:
        # The estimator raises many kinds of error, some from Rust, for what it has no timings of.
        cause = cause_of(error)
        if missing := re.search(r"perf database error: (.*?)(?: perf)? data missing", cause):
            kind = UntimedExpertsError if missing[1] == "MoE" else EstimatorError
            return kind(
                f"The estimator cannot model {self}: it has no timings of this model's "
                f"{missing[1]} kernels there. Try another GPU, precision, --kv-cache-dtype or "
                "--tensor-parallel-size."
            )
        return EstimatorError(f"The estimator cannot model {self}: {cause}")


def gpu_named(name: str) -> str:
    for gpu, system in GPUS.items():
        if name.lower() in (gpu, system):
            return gpu
    raise EstimatorError(
        f"The estimator has no GPU {name!r}. The nearest is {nearest(name, GPUS)[0]}, "
        f"and it knows {', '.join(GPUS)}."
    )


def node_gpus(gpu: str) -> int:
    from aiconfigurator_core.sdk import perf_database

    return int(perf_database.load_system_spec(GPUS[gpu])["node"]["num_gpus_per_node"])
