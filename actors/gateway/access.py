"""Checks a request's API key, and finds its tenant, the scope of its caches and its class."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from actors.api.caller import Caller
from actors.api.errors import ApiError
from actors.config.settings import ApiKey, StartupError
from scheduler.messages import Quota
from scheduler.targets import DEFAULT_CLASS, FLEX_CLASS, Targets

KEY_VARIABLES = ("PACELINE_API_KEY", "VLLM_API_KEY")
MAX_TENANT_CHARACTERS = 128


def configured_keys(keys: Sequence[ApiKey]) -> list[ApiKey]:
    """The keys of the configuration or, if it has none, the one in the environment.

    A variable that is set but empty counts, so that it is refused and leaves no cluster open.
    """
    names = [name for name in KEY_VARIABLES if name in os.environ]
    filled = [name for name in names if os.environ[name]]
    return list(keys) or [ApiKey(env=name) for name in filled or names][:1]


class KeyFault(NamedTuple):
    """Why an entry of the list of keys, or with no `number` the list itself, is refused."""

    cause: str
    number: int | None = None
    label: str | None = None
    may_wait: bool = False
    """It need not stop a start: a key's file that has gone is how that key is revoked."""

    def __str__(self) -> str:
        subject = f"API key {self.number}" if self.number else "The api_keys_file"
        label = f" ({self.label})" if self.label else ""
        return f"{subject}{label} cannot be used: {self.cause}."


class _Holder(NamedTuple):
    """A key that is in force, with its defaults filled in."""

    key: ApiKey
    number: int
    tenant: str
    best_priority: int | None
    quota: Quota | None
    request_quota: Quota | None
    admin: bool
    names_tenants: bool


class Keyring:
    """Holds the keys that are in force, by digest. Made with none, it lets every request in."""

    def __init__(
        self,
        keys: Sequence[ApiKey],
        *,
        follows_list: bool = False,
        cache_scope: str | None = None,
        metrics_key: str = "",
    ) -> None:
        """With `follows_list`, its keys come and go, and it asks for one even while it has none."""
        self.locked = follows_list or bool(keys)
        self.class_names: Callable[[], Collection[str]] | None = None
        """The cluster's classes, which change while it runs. A key that names another is bad."""
        self._follows_list = follows_list
        self._cache_scope = cache_scope
        self._metrics_digest = _digest(metrics_key.encode()) if metrics_key else None
        self.replace(keys)
        if fatal := [str(fault) for fault in self.faults() if not fault.may_wait]:
            raise StartupError(" ".join(fatal))

    def replace(self, entries: Sequence[ApiKey | KeyFault]) -> None:
        """Afterwards only the sound keys among these are in force."""
        faults = [entry for entry in entries if isinstance(entry, KeyFault)]
        keys = [(n, k, k.reveal()) for n, k in enumerate(entries, 1) if isinstance(k, ApiKey)]
        secrets = Counter(secret for *_, secret in keys)
        labels = Counter(key.label for _, key, _ in keys)
        holders = {}
        for number, key, secret in keys:
            if not secret:
                cause = "the variable is empty or not set"
                cause = "the file is missing, empty or not UTF-8 text" if key.file else cause
            elif secrets[secret] > 1:
                cause = "the same key is listed twice"
            elif key.label and labels[key.label] > 1:
                cause = "another key has the same name"
            else:
                digest = _digest(secret.encode())
                holders[digest] = self._holder(key, number, digest, alone=len(entries) == 1)
                continue
            faults.append(KeyFault(cause, number, key.label, may_wait=bool(key.file)))
        self._holders, self._faults = holders, faults
        self._classes = {name for _, key, _ in keys for name in key.classes or ()}

    def _holder(self, key: ApiKey, number: int, digest: bytes, alone: bool) -> _Holder:
        admin = alone if key.admin is None else key.admin
        # A key that is merely the last one left in a changing list keeps the tenant that it had.
        owns_cluster = alone and admin and not self._follows_list
        own_tenant = "" if owns_cluster else f"key-{key.label or digest[:6].hex()}"
        tokens, requests, name = key.tokens_per_minute, key.requests_per_minute, digest[:8].hex()
        return _Holder(
            key,
            number,
            tenant=key.tenant or own_tenant,
            best_priority=key.best_priority if alone else key.best_priority or 0,
            quota=Quota(name, tokens) if tokens else None,
            request_quota=Quota(f"{name}/requests", requests) if requests else None,
            admin=admin,
            names_tenants=not key.tenant and (owns_cluster or bool(key.admin)),
        )

    @property
    def tenants(self) -> list[str]:
        return [holder.tenant for holder in self._holders.values() if holder.tenant]

    def faults(self) -> list[KeyFault]:
        suspects = self._holders.values() if self._unknown_class(self._classes) else ()
        return self._faults + [
            KeyFault(cause, holder.number, holder.key.label)
            for holder in suspects
            if (cause := self._unknown_class(holder.key.classes))
        ]

    def _unknown_class(self, names: Collection[str] | None) -> str | None:
        if not names or self.class_names is None:
            return None
        known = self.class_names()
        unknown = [name for name in names if name not in known]
        return (
            f"it names the class {unknown[0]}, and the classes are {', '.join(known)}"
            if unknown
            else None
        )

    def identify(self, headers: Mapping[str, str]) -> Caller:
        if not self.locked:
            return Caller(_named_tenant(headers))
        if (holder := self._find(headers)) is None:
            raise ApiError(401, "Send a valid API key, as `Authorization: Bearer KEY`.")
        key = holder.key
        if cause := self._unknown_class(key.classes):
            raise ApiError(401, f"This API key cannot be used: {cause}.")
        named = _named_tenant(headers) if holder.names_tenants else ""
        return Caller(
            *(named or holder.tenant, holder.best_priority, key.classes, key.weight, holder.quota),
            cache_scope=self._scope(holder, named),
            request_quota=holder.request_quota,
            models=key.models,
            key_name=key.label,
        )

    def _scope(self, holder: _Holder, named_tenant: str) -> str:
        """X-Tenant picks a part of the key's own scope, so no header reaches another key's."""
        shared = self._cache_scope or holder.key.cache_scope
        return json.dumps([shared, ""] if shared else [holder.tenant, named_tenant])

    def visible_tenants(self, headers: Mapping[str, str]) -> Collection[str] | None:
        """The tenants whose names the sender of these headers may see. None means all."""
        if not self.locked or self._metrics_digest in _offered(headers):
            return None
        holder = self._find(headers)
        if holder is None or self._unknown_class(holder.key.classes):
            return ()
        return None if holder.admin else [holder.tenant]

    def _find(self, headers: Mapping[str, str]) -> _Holder | None:
        """The look-up's time depends on digests only, and so tells nothing of a key."""
        return next(filter(None, map(self._holders.get, _offered(headers))), None)


def _offered(headers: Mapping[str, str]) -> list[bytes]:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    # Anthropic's clients send both, and the bearer may be left over from another service.
    offers = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return [_digest(offered.encode("latin-1")) for offered in offers]


def _named_tenant(headers: Mapping[str, str]) -> str:
    if len(tenant := headers.get("x-tenant", "")) > MAX_TENANT_CHARACTERS:
        raise ApiError(400, f"X-Tenant is over the limit of {MAX_TENANT_CHARACTERS} characters.")
    return tenant


def key_faults(keys: Sequence[ApiKey]) -> list[str]:
    keyring = Keyring([])
    keyring.replace(keys)
    return list(map(str, keyring.faults()))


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
