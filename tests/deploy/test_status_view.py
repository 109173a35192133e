from rich.console import Console

from cluster.status import render

BUSY_REPLICA = {
    "id": "x8k2m4pq",
    "group": "default",
    "state": "draining",
    "device": "NVIDIA A100-SXM4-80GB MIG 3g.40gb",
    "memory_bytes": 42e9,
    "chunk_size": 4096,
    "prefill_budget": 1536,
    "running": 1024,
    "backlog_tokens": 1_234_567,
    "free_blocks": 1,
    "total_blocks": 4,
    "gap_ms": 1250,
    "missing_gap": False,
    "warnings": [],
}


def view(replicas):
    console = Console(width=80, color_system=None)
    queue = {"queued": 3, "queued_tokens": 9000}
    with console.capture() as capture:
        console.print(render({"admission": queue, "gateways": [{}], "replicas": replicas}))
    return capture.get().splitlines()


def test_in_80_columns_only_the_devices_name_is_cut():
    row = view([BUSY_REPLICA])[-1]
    assert row.startswith("x8k2m4pq draining A100-SXM4")
    assert " ".join(row.split()).endswith("42.0 GB 4,096 1,536 1,024 1,234,567 75% 1250 ms")


def test_an_empty_cluster_says_so():
    assert view([])[-1] == "No replica is ready."
