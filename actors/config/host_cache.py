"""The setting `host_cache`: `auto`, `off`, or a size for each replica."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, TypeAdapter, WithJsonSchema

SIZE = r"[0-9]+(\.[0-9]+)? ?[MGTmgt][Ii]?[Bb]?"


def _as_text(value: Any) -> str:
    """Serve and Helm parse their files themselves, and read a bare `off` as false."""
    text = str(value).strip()
    if text.lower() in ("off", "false", "0"):
        return "off"
    if text.lower() == "auto":
        return "auto"
    if not re.fullmatch(SIZE, text):
        raise ValueError("write auto, off, or a size with its unit, such as 200GiB")
    return text


HostCacheSize = Annotated[
    str,
    BeforeValidator(_as_text),
    WithJsonSchema(
        {"anyOf": [{"type": "string", "pattern": f"^(auto|off|{SIZE})$"}, {"enum": [False, 0]}]}
    ),
]


def bytes_of(size: str) -> int | None:
    """None for `auto`, and 0 for `off`. Kubernetes's 200Gi is 200GiB."""
    if size in ("auto", "off"):
        return None if size == "auto" else 0
    return int(TypeAdapter(ByteSize).validate_python(size.rstrip("Bb") + "B"))
