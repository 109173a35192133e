"""Reads numbers and token counts, in the spellings that people and spreadsheets use."""

import math
import re
import unicodedata

from cluster.planning.traces.rows import TraceError, UnusableRowError, locate

# Apostrophes and spaces that group digits. U+FFFD stands for either in a file that is not UTF-8.
_SPACER = r"'\u2019\ufffd\s"
_GROUPED = re.compile(rf"[1-9]\d{{0,2}}([,._{_SPACER}])\d{{3}}(\1\d{{3}})*")
_SPACER_IN_NUMBER = re.compile(rf"(?<=\d)[{_SPACER}](?=\d{{3}}\b)")


def cell_text(value: object) -> str:
    """A value as text, with full-width digits and punctuation in their ASCII forms."""
    return unicodedata.normalize("NFKC", str(value)).strip()


def token_count(value: object, line: int) -> int:
    text = cell_text(value)
    if text.isdecimal() and len(text) < 19:
        return int(text)
    # A count is whole, so the dot in 1.234 can only group thousands. 1.000 could be either.
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise TraceError(
            f"{locate(line, text)} could mean thousands or have three decimals; "
            "write it without the dot"
        )
    grouped = isinstance(value, str) and _GROUPED.fullmatch(text)
    count = parse_number(re.sub(r"\D", "", text) if grouped else text)
    if count is None or count < 0 or count != int(count):
        raise UnusableRowError(f"{locate(line, text)} is not a number of tokens")
    return int(count)


def parse_number(text: str) -> float | None:
    """A finite number. A single comma is taken as the decimal mark."""
    if not text.replace(".", "", 1).isdecimal():
        text = _SPACER_IN_NUMBER.sub("", text)
        if len(marks := re.findall("[,.]", text)) > 1:
            # The last mark is the decimal one, unless they are all alike.
            if not re.fullmatch(r"\d{1,3}([,.]\d{3})+([,.]\d+)?", text):
                return None
            text = text.replace(marks[0], "")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
