"""Holds a request's body as it arrives, and counts what parsing it would build."""

import codecs
import itertools
from array import array

from actors.api.errors import ApiError
from actors.config.settings import Limits

# What vLLM holds for a body: its bytes, the parsed JSON, the checked request and the prompt.
COPIES_OF_BODY, ITEM_BYTES, NUMBER_BYTES = 4, 200, 50
# Compressed audio grows about tenfold as it is decoded.
COPIES_OF_AUDIO = 12

_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class Body:
    """The bytes so far, and counts of what parsing them would build.

    `items` are arrays, objects and strings. `numbers` counts commas, so it bounds the rest.
    """

    def __init__(self, limits: Limits) -> None:
        self.size = 0
        self._pieces: list[bytes] = []
        self.items = self.numbers = self.text_bytes = 0
        self.limits = limits
        self._quotes = self._containers = self._depth = 0
        self._backslash = b""
        self._utf8 = codecs.getincrementaldecoder("utf-8")()

    @property
    def data(self) -> bytes:
        self._pieces = [b"".join(self._pieces)]
        return self._pieces[0]

    @property
    def memory_bytes(self) -> int:
        values_bytes = ITEM_BYTES * self.items + NUMBER_BYTES * self.numbers
        return COPIES_OF_BODY * self.size + values_bytes

    def add(self, piece: bytes) -> None:
        limits = self.limits
        if self.size + len(piece) > limits.body_bytes:
            raise too_large(limits)
        self._pieces.append(piece)
        self.size += len(piece)
        try:
            self._utf8.decode(piece)
        except UnicodeDecodeError:
            raise ApiError(400, "The body is not valid JSON: it is not UTF-8.") from None
        if b"\\" in (plain := self._backslash + piece):
            # With these two escapes gone, every quote begins or ends a string.
            plain = plain.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if plain.endswith(b"\\") else b""
        parts, in_string = plain.split(b'"'), self._quotes % 2
        self._quotes += len(parts) - 1
        self.text_bytes += sum([len(s) for s in parts[1 - in_string :: 2] if not _is_base64(s)])

        structure = b"".join(parts[in_string::2])
        steps = array("b", structure.translate(_DEPTH_STEPS, _NOT_BRACKETS))
        if max(itertools.accumulate(steps, initial=self._depth)) > limits.json_depth:
            raise ApiError(400, f"The body nests over {limits.json_depth} levels (json_depth).")
        self._depth += sum(steps)
        self._containers += steps.count(1)
        self.items = self._containers + self._quotes // 2
        self.numbers += structure.count(b",")
        if self.items > limits.json_items:
            raise ApiError(
                400,
                f"The body has over {limits.json_items} arrays, objects and strings (json_items).",
            )


class Form(Body):
    """A multipart body with an audio file."""

    @property
    def memory_bytes(self) -> int:
        return COPIES_OF_AUDIO * self.size

    def add(self, piece: bytes) -> None:
        if self.size + len(piece) > self.limits.body_bytes:
            raise too_large(self.limits)
        self._pieces.append(piece)
        self.size += len(piece)


def _is_base64(string: bytes) -> bool:
    """Only a guess, which decides nothing but where the request is handled."""
    return len(string) > 1024 and string.isascii() and b" " not in string and b"\\" not in string


def too_large(limits: Limits) -> ApiError:
    return ApiError(413, f"The body is over the limit of {limits.body_bytes} bytes (body_bytes).")
