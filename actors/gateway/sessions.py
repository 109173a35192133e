"""Reads the name that a client gives its session. Only a hash of it goes any further."""

import hashlib

import msgspec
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


class _Conversation(msgspec.Struct):
    messages: list[msgspec.Raw] = []
    input: list[msgspec.Raw] | str = []


class _Message(msgspec.Struct):
    role: str = ""


def opening_of(body: bytes, tenant: str) -> tuple[bytes, bool] | None:
    """A hash of the messages up to the user's first, and whether no answer follows them yet."""
    try:
        conversation = msgspec.json.decode(body, type=_Conversation)
        given = conversation.messages or conversation.input
        messages = given if isinstance(given, list) else []
        roles = [msgspec.json.decode(message, type=_Message).role for message in messages]
        opening = b"".join(messages[: roles.index("user") + 1])
    except (ValueError, msgspec.DecodeError):
        return None
    digest = hashlib.blake2b(ascii(tenant).encode() + opening, digest_size=8).digest()
    return digest, "assistant" not in roles


def in_hex(hash: int) -> str:
    return hash.to_bytes(8, signed=True).hex()
