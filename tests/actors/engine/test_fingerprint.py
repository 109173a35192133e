import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from actors.engine import fingerprint as module

MEGABYTE = 2**20


def fingerprint(folder):
    unset = dict.fromkeys(["revision", "tokenizer_revision", "download_dir", "hf_overrides"])
    return module.fingerprint(SimpleNamespace(model=str(folder), tokenizer="some/other", **unset))


def save(folder, layer=None, part=slice(None)):
    """Large tensors with small ones between them. `part` of `layer` is changed."""
    tensors = {str(n): np.zeros(100 if n % 2 else MEGABYTE, np.uint8) for n in range(8)}
    if layer is not None:
        tensors[str(layer)][part] = 1
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return fingerprint(folder)


def test_a_model_is_known_by_every_byte_and_not_by_its_place(tmp_path):
    (folder := tmp_path / "model").mkdir()
    before = save(folder)
    assert fingerprint(shutil.copytree(folder, tmp_path / "copy")) == before == save(folder)
    assert save(folder, 2, slice(700_001, 700_002)) != before


@pytest.mark.parametrize("file", ["merges.txt", "1_Pooling/config.json"])
def test_the_files_beside_the_weights_count(tmp_path, file):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / file).write_text("one")
    before = fingerprint(tmp_path)
    (tmp_path / file).write_text("two")
    assert fingerprint(tmp_path) != before


def test_a_model_too_large_to_read_is_known_by_each_of_its_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "READ_BYTES", 4096)
    monkeypatch.setattr(module, "PIECE_BYTES", 512)
    monkeypatch.setattr(module, "WHOLE_BYTES", 4096)
    reads, pread = [], module.os.pread
    monkeypatch.setattr(module.os, "pread", lambda *at: reads.append(at[1]) or pread(*at))
    before = save(tmp_path)
    assert 0 < sum(reads) <= 4096 + 8 * 512
    assert len({before, *(save(tmp_path, layer) for layer in range(8))}) == 9
