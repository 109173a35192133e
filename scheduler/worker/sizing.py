"""The largest chunk that a device takes follows from its memory."""

# Decimal, as the cards are sold: an "80 GB" H100 reports 79.6 GiB.
GB = 10**9


def chunk_size_for(memory_bytes: int | None) -> int:
    """The chunk size in tokens. Unknown memory gets the smallest."""
    if memory_bytes is not None and memory_bytes >= 80 * GB:
        return 8192
    if memory_bytes is not None and memory_bytes >= 40 * GB:
        return 4096
    return 2048
