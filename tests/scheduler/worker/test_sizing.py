import pytest

from scheduler.worker.sizing import chunk_size_for

MIB = 2**20


@pytest.mark.parametrize(
    ("memory_bytes", "chunk_size"),
    [
        pytest.param(143_771 * MIB, 8192, id="H200"),
        pytest.param(81_559 * MIB, 8192, id="H100 80 GB"),
        pytest.param(81_038 * MIB, 8192, id="A100 80 GB"),
        pytest.param(46_068 * MIB, 4096, id="L40S"),
        pytest.param(40_326 * MIB, 4096, id="A100 40 GB"),
        pytest.param(40_192 * MIB, 4096, id="MIG 3g.40gb"),
        pytest.param(23_028 * MIB, 2048, id="A10"),
        pytest.param(9728 * MIB, 2048, id="MIG 1g.10gb"),
        pytest.param(80 * 10**9, 8192, id="80 GB"),
        pytest.param(80 * 10**9 - 1, 4096, id="just under 80 GB"),
        pytest.param(40 * 10**9 - 1, 2048, id="just under 40 GB"),
        pytest.param(None, 2048, id="failed probe"),
    ],
)
def test_chunk_size_follows_memory_in_decimal_gigabytes(memory_bytes, chunk_size):
    assert chunk_size_for(memory_bytes) == chunk_size
