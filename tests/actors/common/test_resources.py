import os

import psutil
import pytest

from actors.common.resources import cpu_cores, memory_bytes

V2 = "0::/pod/worker\n"
V1 = "4:memory:/pod/worker\n3:cpu,cpuacct:/pod\n1:name=systemd:/\n"
MACHINE = psutil.virtual_memory().total


def cgroups(folder, membership, files):
    for name, value in {"self": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}")
    return folder, folder / "self"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, {"pod/worker/memory.max": "3000\n"}, 3000),
        (V2, {"pod/worker/memory.max": "max", "pod/memory.max": 2000}, 2000),
        (V2, {"memory.max": 1000}, 1000),  # A container sees its own group as the root.
        (V2, {"pod/worker/memory.max": "max"}, MACHINE),
        (V1, {"memory/pod/worker/memory.limit_in_bytes": 4000}, 4000),
        (V1, {"memory/pod/worker/memory.limit_in_bytes": 9223372036854771712}, MACHINE),
        ("", {}, MACHINE),
    ],
)
def test_memory_is_the_tightest_limit(tmp_path, membership, files, expected):
    assert memory_bytes(*cgroups(tmp_path, membership, files)) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, {"pod/cpu.max": "50000 100000"}, 0.5),
        (V2, {"pod/cpu.max": "max 100000"}, len(os.sched_getaffinity(0))),
        (
            V1,
            {"cpu,cpuacct/pod/cpu.cfs_quota_us": 25, "cpu,cpuacct/pod/cpu.cfs_period_us": 100},
            0.25,
        ),
    ],
)
def test_cores_follow_the_quota(tmp_path, membership, files, expected):
    assert cpu_cores(*cgroups(tmp_path, membership, files)) == expected
