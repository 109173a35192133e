"""A model's step times and KV cache on a real GPU, as NVIDIA's aiconfigurator-core estimates them.

The estimator adds up kernels that NVIDIA timed under vLLM. It is an optional extra, and is imported
only when a profile is asked for. Its answers are tabulated once, which makes a simulated step ten
times cheaper and lets the profile travel to processes that never load the estimator.
"""

import difflib
import functools
import importlib.metadata
import importlib.util
import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from scheduler.simulation.curve import Surface, TabulatedCurve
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
# vLLM's defaults.
MEMORY_UTILIZATION = 0.92
BLOCK_SIZE = 16


def _spaced(last: int, per_doubling: int) -> list[int]:
    steps = (last.bit_length() - 1) * per_doubling
    return sorted({round(2 ** (step / per_doubling)) for step in range(steps + 1)})


# Where the estimator is sampled. Tokens are dense, because kernels change with the batch's size.
_TOKENS = _spaced(16_384, 4)
_DECODES = _spaced(1024, 4)
_LENGTHS = 1, *(length for length in _spaced(131_072, 1) if length >= 128)


class EstimatorError(ValueError):
    """The estimator cannot give what was asked, and why."""


class UntimedExpertsError(EstimatorError):
    """The model's experts were not timed on that GPU, or not when split in that way."""


def installed() -> bool:
    return importlib.util.find_spec("aiconfigurator_core") is not None


@functools.cache
def estimated_profile(model: str, gpu: str, tensor_parallel_size: int = 1) -> Profile:
    """One replica of `model`, a bundled name or a local folder, on that many of `gpu`."""
    try:
        return Estimator(model, gpu, tensor_parallel_size).profile()
    except UntimedExpertsError:
        # On some GPUs, experts were timed only whole, as under --enable-expert-parallel.
        return Estimator(model, gpu, tensor_parallel_size, expert_parallel=True).profile()


class Estimator:
    """aiconfigurator-core, set up for one model on one replica's GPUs."""

    def __init__(
        self, model: str, gpu: str, tensor_parallel_size: int = 1, expert_parallel: bool = False
    ) -> None:
        self._expert_parallel = expert_parallel
        self.model, self.gpu = model_named(model), gpu_named(gpu)
        from aiconfigurator_core.sdk import RustForwardPassPerfModel, models, perf_database

        self._system, self._size = GPUS[self.gpu], tensor_parallel_size
        self._version = perf_database.get_latest_database_version(self._system, "vllm")
        self._memory_bytes = perf_database.load_system_spec(self._system)["gpu"]["mem_capacity"]
        self.chunk_size = chunk_size_for(self._memory_bytes)
        # vLLM's default for a server.
        large = self._memory_bytes >= 70 * 2**30 and self.gpu != "a100"
        self.max_sequences = 1024 if large else 256
        self._parallel = {"tp_size": tensor_parallel_size, "pp_size": 1}
        try:
            if models.check_is_moe(self.model):
                whole = tensor_parallel_size if expert_parallel else 1
                self._parallel |= {"moe_tp_size": self._size // whole, "moe_ep_size": whole}
            self._engine = RustForwardPassPerfModel.from_native(
                {
                    "schema_version": 1,
                    "model_name": self.model,
                    "system_name": self._system,
                    "backend": "vllm",
                    "backend_version": self._version,
                    "extra": {},
                    **self._parallel,
                }
            )
        except Exception as error:
            raise self._unsupported(error) from None

    def __str__(self) -> str:
        return f"{self.model} on {self._size} {self.gpu}"

    def profile(self) -> Profile:
        source = (
            f"estimated by aiconfigurator-core {importlib.metadata.version('aiconfigurator-core')} "
            f"from kernels that NVIDIA timed on that GPU under vLLM {self._version}"
        )
        return Profile(
            name=self.gpu,
            total_blocks=self.kv_tokens() // BLOCK_SIZE,
            step_time=self.curve(),
            chunk_size=self.chunk_size,
            block_size=BLOCK_SIZE,
            max_sequences=self.max_sequences,
            source=source + (", with --enable-expert-parallel" if self._expert_parallel else ""),
        )

    def kv_tokens(self) -> int:
        from aiconfigurator_core.sdk import estimate_kv_cache

        try:
            estimate = estimate_kv_cache(
                self.model,
                self._system,
                "vllm",
                self._version,
                max_num_tokens=self.chunk_size + self.max_sequences,
                max_batch_size=self.max_sequences,
                memory_fraction_kind="of_total",
                memory_fraction_value=MEMORY_UTILIZATION,
                **self._parallel,
            )
        except ValueError as error:
            if "no KV budget" not in str(error):
                raise self._unsupported(error) from None
            raise EstimatorError(
                f"{self.model} does not fit on {self._size} {self.gpu} "
                f"({self._memory_bytes / GB:.0f} GB a GPU): it leaves no room for a KV cache. "
                "Raise --tensor-parallel-size, or choose a larger GPU or a quantized model."
            ) from None
        return int(estimate["total_kv_size_tokens"])

    def step_ms(
        self, tokens: int = 0, start: int = 0, decodes: int = 0, context: int = 1, chunks: int = 1
    ) -> float:
        """A step of `tokens` in equal `chunks` from `start`, and decodes of `context` each."""
        step = {
            "num_prefill_requests": chunks if tokens else 0,
            "sum_prefill_tokens": tokens,
            "sum_prefill_kv_tokens": start * chunks,
            "num_decode_requests": decodes,
            "sum_decode_kv_tokens": decodes * context,
        }
        try:
            return self._engine.estimate_forward_pass_time_ms(
                {"version": 1, "scheduled_requests": step}
            )
        except Exception as error:
            raise self._unsupported(error) from None

    def curve(self) -> TabulatedCurve:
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
        cause = str(error).strip().partition("\n")[0].rpartition("Error: ")[2]
        if missing := re.search(r"perf database error: (.*?)(?: perf)? data missing", cause):
            kind = UntimedExpertsError if missing[1] == "MoE" else EstimatorError
            return kind(
                f"The estimator cannot model {self}: it has no timings of this model's "
                f"{missing[1]} kernels there. Try another GPU, precision or --tensor-parallel-size."
            )
        if isinstance(error, KeyError):
            cause = f"its config.json has no {cause}."
        elif isinstance(error, json.JSONDecodeError):
            cause = f"its config.json is not JSON: {cause}."
        return EstimatorError(f"The estimator cannot model {self}: {cause}")


def model_named(name: str) -> str:
    """A local folder, or the bundled model of that name in any case. Nothing is downloaded."""
    if not installed():
        raise EstimatorError(
            "A model's step times (--model) need NVIDIA's estimator, on Python 3.11 to 3.13. "
            "Install it with: pip install 'aiconfigurator-core==0.12.*'"
        )
    # It logs a warning for each table of timings that it borrows, used by this model or not.
    logging.getLogger("aiconfigurator_core").setLevel(logging.CRITICAL)
    from aiconfigurator_core.sdk.common import DefaultHFModels

    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if not (folder / "config.json").is_file():
            raise EstimatorError(f"The folder {name} has no config.json, so it is not a model.")
        return str(folder)
    known = {model.lower(): model for model in DefaultHFModels}
    if name.lower() in known:
        return known[name.lower()]
    raise EstimatorError(
        f"{name!r} is neither a folder nor a model that the estimator knows. The nearest are "
        f"{', '.join(_nearest(name, known.values()))}. For any other model, give a folder that "
        "holds its config.json."
    )


def context_tokens(model: str) -> int:
    """The longest sequence that the model's config allows."""
    name = model_named(model)
    from aiconfigurator_core.sdk.utils import get_model_config_from_model_path

    return int(get_model_config_from_model_path(name)["context"])


def gpu_named(name: str) -> str:
    for gpu, system in GPUS.items():
        if name.lower() in (gpu, system):
            return gpu
    raise EstimatorError(
        f"The estimator has no GPU {name!r}. The nearest is {_nearest(name, GPUS)[0]}, "
        f"and it knows {', '.join(GPUS)}."
    )


def _nearest(name: str, known: Iterable[str]) -> list[str]:
    """The five most alike, whatever their case and owner."""

    def likeness(other: str) -> float:
        ours, theirs = (text.lower().rpartition("/")[2] for text in (name, other))
        # Names often differ by this ending alone, and it says nothing about a model's speed.
        ours, theirs = ours.replace("-instruct", ""), theirs.replace("-instruct", "")
        return difflib.SequenceMatcher(None, ours, theirs).ratio()

    return sorted(sorted(known), key=likeness, reverse=True)[:5]
