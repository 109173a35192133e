"""Reads the name that a client gives its session. Only a hash of it goes any further."""

import hashlib

from starlette.datastructures import Headers

# For each kind of client: the session's header, and the one that tells its agents apart.
NAMING_HEADERS = (
    ("x-claude-code-session-id", "x-claude-code-agent-id"),
    ("session-id", "thread-id"),  # Codex.
    ("x-session-affinity", "x-session-id"),  # opencode.
    ("x-dynamo-session-id",),
)


def session_of(headers: Headers, tenant: str) -> int:
    """0 if it has no name. Two tenants that choose one name get different hashes."""
    for names in NAMING_HEADERS:
        if any(values := [headers.get(name, "").strip() for name in names]):
            digest = hashlib.blake2b(ascii((tenant, values)).encode(), digest_size=8).digest()
            return int.from_bytes(digest, signed=True)
    return 0


def in_hex(hash: int) -> str:
    return hash.to_bytes(8, signed=True).hex()
