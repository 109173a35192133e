"""Checks a request's API key, finds its tenant and class, and holds its body to the limits."""

import hashlib
import hmac
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from actors.gateway.caller import ApiError, Caller
from actors.settings import ApiKey, Limits, StartupError
from scheduler.messages import Quota
from scheduler.targets import DEFAULT_CLASS, FLEX_CLASS, Targets

KEY_VARIABLES = ("PACELINE_API_KEY", "VLLM_API_KEY")
MAX_TENANT_CHARACTERS = 128


def configured_keys(keys: Sequence[ApiKey]) -> list[ApiKey]:
    """The keys of the configuration or, if it has none, the one in the environment."""
    return list(keys) or [ApiKey(env=name) for name in KEY_VARIABLES if os.environ.get(name)][:1]


class Keyring:
    """Holds the digest of each API key. With no keys, it lets every request in."""

    def __init__(self, keys: Sequence[ApiKey]) -> None:
        self._keys: list[tuple[bytes, ApiKey, Quota | None]] = []
        for number, key in enumerate(keys, 1):
            secret = key.reveal()
            if not secret:
                source = f"the variable {key.env}" if key.env else "it"
                raise StartupError(f"API key {number} cannot be used: {source} is empty.")
            if len(keys) > 1:
                # Otherwise one client could claim another's tenant, or a more urgent priority.
                tenant, best = key.tenant or f"key-{number}", key.best_priority or 0
                key = key.model_copy(update={"tenant": tenant, "best_priority": best})
            limit = key.tokens_per_minute
            quota = Quota(f"key-{number}", limit) if limit else None
            self._keys.append((_digest(secret.encode()), key, quota))

    @property
    def tenants(self) -> list[str]:
        return [key.tenant for _, key, _ in self._keys if key.tenant]

    def identify(self, headers: Mapping[str, str]) -> Caller:
        key, quota = self._find(headers) if self._keys else (None, None)
        tenant = (key and key.tenant) or headers.get("x-tenant", "")
        if len(tenant) > MAX_TENANT_CHARACTERS:
            raise ApiError(
                400, f"X-Tenant is over the limit of {MAX_TENANT_CHARACTERS} characters."
            )
        if key is None:
            return Caller(tenant)
        return Caller(tenant, key.best_priority, key.classes, key.weight, quota)

    def _find(self, headers: Mapping[str, str]) -> tuple[ApiKey, Quota | None]:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = bearer if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        # Digests are equally long and every key is compared, so timing reveals nothing of a key.
        digest = _digest(offered.encode("latin-1"))
        matches = [entry for entry in self._keys if hmac.compare_digest(digest, entry[0])]
        if not matches:
            raise ApiError(401, "Send a valid API key, as `Authorization: Bearer KEY`.")
        return matches[0][1:]


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def choose_class(caller: Caller, header: str | None, flex: bool, targets: Targets) -> None:
    """Takes the class from X-Service-Class, else from `service_tier`, else from the key."""
    asked = header or (FLEX_CLASS if flex else None)
    if asked is not None and asked not in targets.class_names:
        known = ", ".join(targets.class_names)
        raise ApiError(400, f"X-Service-Class names no class. The classes are {known}.")
    if asked is not None and caller.classes and asked not in caller.classes:
        allowed = ", ".join(caller.classes)
        raise ApiError(403, f"This key may not use the class {asked}. It may use {allowed}.")
    caller.service_class = asked or (caller.classes[0] if caller.classes else DEFAULT_CLASS)
    caller.best_effort = targets.is_best_effort(caller.service_class)


class Asked(NamedTuple):
    """What the gateway itself needs from a body."""

    streams: int
    flex: bool


def too_large(limits: Limits) -> ApiError:
    return ApiError(413, f"The body is over the limit of {limits.body_bytes} bytes (body_bytes).")


def check_body(body: bytes, limits: Limits) -> Asked:
    """Refuses a body that is past a limit."""
    too_deep = ApiError(400, f"The body nests over {limits.json_depth} levels deep (json_depth).")
    try:
        request = msgspec.json.decode(body)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(request, dict):
        raise ApiError(400, "The body must be a JSON object.")
    # Counting brackets spares a walk over every token of a prompt that is given as ids.
    brackets = body.count(b"[") + body.count(b"{")
    if brackets > limits.json_depth and _deeper_than(request, limits.json_depth):
        raise too_deep

    prompt = request.get("prompt")
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = len(prompt) if isinstance(prompt, list) and is_batch else 1
    if prompts > limits.prompts:
        message = f"{prompts} prompts are over the limit of {limits.prompts} (prompts)."
        raise ApiError(400, message, param="prompt")
    n = _count(request.get("n"))
    if n > limits.n:
        raise ApiError(400, f"n is over the limit of {limits.n} (n).", param="n")
    modalities = request.get("modalities")
    if isinstance(modalities, list) and "audio" in modalities:
        raise ApiError(400, "Speech output is not supported; ask for text.", param="modalities")
    return Asked(prompts * int(n), request.get("service_tier") == FLEX_CLASS)


def _count(value: object) -> float:
    """Reads `n` as leniently as vLLM will. An unreadable value counts as 1: vLLM refuses it."""
    try:
        count = float(value) if isinstance(value, int | float | str) else 1
    except ValueError:
        return 1
    except OverflowError:
        return float("inf")
    return count if count > 1 else 1


def _deeper_than(document: Any, depth: int) -> bool:
    level = [document]
    for _ in range(depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True
