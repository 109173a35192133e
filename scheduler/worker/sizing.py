"""A replica's chunks and its host cache follow from its device's memory, and its node's."""

# Decimal, as the cards are sold: an "80 GB" H100 reports 79.6 GiB.
GB = 10**9
# Pinned memory cannot be reclaimed, so the rest is left to gateways, Ray and the page cache.
HOST_CACHE_SHARE = 0.5
# What an engine needs of the host's memory for each GPU, to load and compile its model.
ENGINE_BYTES = 24 * GB
# What one GPU loads from a host cache, over 16 lanes of PCIe 4. It is assumed, and not measured.
LOAD_BYTES_PER_MS = 25 * GB / 1000


def chunk_size_for(memory_bytes: int | None) -> int:
    """The chunk size in tokens. Unknown memory gets the smallest."""
    if memory_bytes is not None and memory_bytes >= 80 * GB:
        return 8192
    if memory_bytes is not None and memory_bytes >= 40 * GB:
        return 4096
    return 2048


def host_cache_bytes_for(memory_bytes: int, available_bytes: int, share: float, gpus: int) -> int:
    """What a replica may pin of its node's memory, of which `share` is its own."""
    own_bytes = memory_bytes * share
    spare_bytes = min(own_bytes, available_bytes) - ENGINE_BYTES * gpus
    return int(max(min(HOST_CACHE_SHARE * own_bytes, spare_bytes), 0))
