"""Device profiles for the simulator: built in, or exported from a live cluster."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from scheduler.simulation.workload import MAX_REPLICAS, Profile
from scheduler.step_time import StepShape, StepTime
from scheduler.worker.sizing import GB, chunk_size_for

# An 8B model. The H100's base and per-token costs agree with public profiles (BLIS and Vidur); the
# rest is derived from FLOPs and bandwidth. Export a profile to plan with measured figures.
_FORMULA = "a built-in formula, not measured on a GPU. Give --model for your own model's"
_TOKEN_BYTES = 131_072
H100_STEP_TIME = StepTime(6.9, 0.020, 0.025, 5e-5, 1.2e-6)
H100 = Profile(
    "h100",
    H100_STEP_TIME,
    420_000 // 16,
    chunk_size_for(80 * GB),
    source=_FORMULA,
    token_bytes=_TOKEN_BYTES,
)
A100_40 = Profile(
    "a100-40",
    StepTime(14.0, 0.060, 0.025, 1.1e-4, 3.5e-6),
    150_000 // 16,
    chunk_size_for(40 * GB),
    source=_FORMULA,
    token_bytes=_TOKEN_BYTES,
)
BUILT_IN = {profile.name: profile for profile in (H100, A100_40)}

MOST_BENDS = 20

_Cost = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_PositiveCost = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ProfileError(ValueError):
    """A fleet or a profile that cannot be used, and why."""


class _StepTimeFields(BaseModel, extra="forbid"):
    base_ms: _PositiveCost
    prefill_token_ms: _PositiveCost
    decode_ms: _Cost
    context_token_ms: _Cost
    pair_ms: _Cost
    encoder_token_ms: _Cost = 0.0
    # Version 1 has none of these, which makes it a straight line.
    draft_ms: _Cost = 0.0
    prefill_bends_ms: tuple[FiniteFloat, ...] = Field(default=(), max_length=MOST_BENDS)
    decode_bends_ms: tuple[FiniteFloat, ...] = Field(default=(), max_length=MOST_BENDS)
    own_token_ms: _Cost = 0.0

    @model_validator(mode="after")
    def _every_step_takes_time(self) -> Self:
        step_time, sizes = StepTime(**self.model_dump()), [2**n for n in range(MOST_BENDS)]
        shapes = [shape for size in sizes for shape in (StepShape(size), StepShape(0, size))]
        if min(map(step_time.step_ms, shapes)) <= 0:
            raise ValueError("its bends make a step take no time")
        return self


class _ProfileFile(BaseModel):
    version: Literal[1, 2, 3]
    device: str
    memory_bytes: int | None = None
    chunk_size: PositiveInt
    block_size: PositiveInt
    total_blocks: PositiveInt
    max_sequences: PositiveInt
    max_model_len: PositiveInt | None = None
    step_time: _StepTimeFields
    host_cache_bytes: NonNegativeInt = 0
    host_cache_tokens: NonNegativeInt = 0
    ranks: int = Field(default=1, ge=1, le=MAX_REPLICAS)
    """Only version 3 has several. Its caches and slots are then each one's."""


def export_profile(replica: dict[str, Any]) -> dict[str, Any]:
    """The JSON of a profile file, from one entry of `GET /cluster`'s replicas."""
    if not isinstance(ranks := replica.get("ranks"), list) or len(ranks) == 1:
        fields = _validated({**replica, "version": 2, "ranks": 1}, "This replica")
        return fields.model_dump(exclude={"ranks": True, "step_time": {"own_token_ms"}})
    each = ranks[0] | {"host_cache_bytes": replica["host_cache_bytes"] // len(ranks)}
    whole = {**replica, **each, "version": 3, "ranks": len(ranks)}
    return _validated(whole, "This replica").model_dump()


def profile_from_json(name: str, content: Any) -> Profile:
    fields = _validated(content, name)
    return Profile(
        name=name,
        step_time=StepTime(**fields.step_time.model_dump()),
        total_blocks=fields.total_blocks,
        chunk_size=fields.chunk_size,
        block_size=fields.block_size,
        max_sequences=fields.max_sequences,
        max_model_len=fields.max_model_len,
        ranks=fields.ranks,
        host_tokens=fields.host_cache_tokens,
        token_bytes=fields.host_cache_bytes / (fields.host_cache_tokens or 1) or None,
        source=f"what a live replica learned on its device, {fields.device}",
    )


def is_profile_file(name: str) -> bool:
    return name.endswith(".json") or (name not in BUILT_IN and Path(name).expanduser().is_file())


def load_profile(name: str) -> Profile:
    """A built-in profile by its name, or an exported one by its path."""
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    try:
        return profile_from_json(name, json.loads(Path(name).expanduser().read_bytes()))
    except OSError as error:
        raise ProfileError(
            f"{name!r} is not a built-in profile ({', '.join(BUILT_IN)}), "
            f"nor a profile file: {error.strerror}. For other GPUs, give --model."
        ) from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ProfileError(f"{name} is not JSON: {error}.") from None


def fleet_groups(text: str) -> list[tuple[int, str]]:
    """Each group's number of replicas and name, from text such as `4xh100,2xmine.json`."""
    groups = []
    for group in text.split(","):
        match = re.fullmatch(r"\s*(?:(\d+)\s*[xX×]\s*)?(\S.*?)\s*", group)
        if not match:
            raise ProfileError(f"The fleet {text!r} has an empty part. Write it like 8xh100.")
        groups.append((int(match[1] or 1), match[2]))
    counts = [count for count, _ in groups]
    if min(counts) < 1 or sum(counts) > MAX_REPLICAS:
        raise ProfileError(f"A fleet takes 1 to {MAX_REPLICAS} replicas, not {text!r}.")
    return groups


def describe_fleet(fleet: Sequence[Profile]) -> str:
    names = Counter(profile.name for profile in fleet)
    return ",".join(f"{count}x{name}" for name, count in names.items())


def _validated(content: Any, source: str) -> _ProfileFile:
    try:
        return _ProfileFile.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top level"
        raise ProfileError(f"{source} is not a usable profile: {where}: {first['msg']}.") from None
