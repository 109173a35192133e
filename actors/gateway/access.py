"""Checks a request's API key, and finds its tenant and its class."""

import hashlib
import hmac
import json
import os
from collections.abc import Mapping, Sequence

from actors.gateway.caller import Caller
from actors.gateway.errors import ApiError
from actors.settings import ApiKey, StartupError
from scheduler.messages import Quota
from scheduler.targets import DEFAULT_CLASS, FLEX_CLASS, Targets

KEY_VARIABLES = ("PACELINE_API_KEY", "VLLM_API_KEY")
MAX_TENANT_CHARACTERS = 128


def configured_keys(keys: Sequence[ApiKey]) -> list[ApiKey]:
    """The keys of the configuration or, if it has none, the one in the environment."""
    return list(keys) or [ApiKey(env=name) for name in KEY_VARIABLES if os.environ.get(name)][:1]


def key_faults(keys: Sequence[ApiKey]) -> list[str]:
    return [_fault(number, key) for number, key in enumerate(keys, 1) if not key.reveal()]


def _fault(number: int, key: ApiKey) -> str:
    cause = f"the variable {key.env} is empty" if key.env else "it is empty"
    if key.file:
        cause = f"the file {key.file} is missing, empty or not UTF-8 text"
    return f"API key {number} cannot be used: {cause}."


class Keyring:
    """Holds the digest of each API key. If it is made with none, it lets every request in."""

    def __init__(
        self, keys: Sequence[ApiKey], *, locked: bool = False, cache_scope: str | None = None
    ) -> None:
        """With `locked`, it asks for a key even while it has none."""
        self._cache_scope = cache_scope
        self.locked = locked or bool(keys)
        self._keys: list[tuple[bytes, ApiKey, Quota | None]] = []
        # A missing file is a revoked key, which must not keep a gateway from starting.
        if any(not key.file and not key.reveal() for key in keys):
            raise StartupError(" ".join(key_faults(keys)))
        self.replace(keys)

    def replace(self, keys: Sequence[ApiKey]) -> list[str]:
        """Takes those of the keys that can be read, and says what is wrong with the others."""
        usable, faults = [], []
        for number, key in enumerate(keys, 1):
            if not (secret := key.reveal()):
                faults.append(_fault(number, key))
                continue
            if len(keys) > 1:
                # Otherwise one client could claim another's tenant, or a more urgent priority.
                tenant, best = key.tenant or f"key-{number}", key.best_priority or 0
                key = key.model_copy(update={"tenant": tenant, "best_priority": best})
            digest, limit = _digest(secret.encode()), key.tokens_per_minute
            # Not named by its number, which changes when an earlier key is removed.
            quota = Quota(digest[:8].hex(), limit) if limit else None
            usable.append((digest, key, quota))
        self._keys = usable
        return faults

    @property
    def tenants(self) -> list[str]:
        return [key.tenant for _, key, _ in self._keys if key.tenant]

    def identify(self, headers: Mapping[str, str]) -> Caller:
        key, quota = self._find(headers) if self.locked else (None, None)
        tenant = (key and key.tenant) or headers.get("x-tenant", "")
        if len(tenant) > MAX_TENANT_CHARACTERS:
            raise ApiError(
                400, f"X-Tenant is over the limit of {MAX_TENANT_CHARACTERS} characters."
            )
        if key is None:
            return Caller(tenant)
        scope = self._scope(key, tenant)
        return Caller(tenant, key.best_priority, key.classes, key.weight, quota, scope)

    def _scope(self, key: ApiKey, tenant: str) -> str:
        """A tenant that only X-Tenant names gets a part of the key's scope, never another's."""
        shared = self._cache_scope or key.cache_scope or key.tenant
        return json.dumps([shared] if shared else ["", tenant])

    def _find(self, headers: Mapping[str, str]) -> tuple[ApiKey, Quota | None]:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Anthropic's clients send both, and the bearer may be left over from another service.
        offers = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        # Digests are equally long and every key is compared, so timing reveals nothing of a key.
        digests = [_digest(offered.encode("latin-1")) for offered in offers]
        matches = [e for digest in digests for e in self._keys if hmac.compare_digest(digest, e[0])]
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
