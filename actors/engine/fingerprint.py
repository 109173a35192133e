"""Identifies a model and tokenizer, so that a stream never fails over onto different ones."""

import functools
import hashlib
import json
import math
import os
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import try_to_load_from_cache

# Every gateway and worker reads about this much of a model's folder as it starts. A smaller model
# is hashed whole. Of a larger one, which would take minutes, pieces of every tensor are.
READ_BYTES = 2 << 30
PIECE_BYTES = 1 << 16
# Files up to this size, such as configs and tokenizers, are always hashed whole.
WHOLE_BYTES = 64 << 20
READERS = 8
# Some file systems keep times this coarsely, so a file this new can change with no trace in them.
SETTLING_S = 2
MODEL_FILES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".gguf"),
    *(".json", ".model", ".tiktoken", ".txt", ".py"),
)


def fingerprint(arguments: Namespace) -> str:
    """The same in a gateway and a worker, whatever their devices, data types and quantization.

    Call it after the download.
    """
    tokenizer = arguments.tokenizer or arguments.model
    parts = (
        _version(arguments.model, arguments.revision, arguments.download_dir),
        _version(tokenizer, arguments.tokenizer_revision or arguments.revision, None),
        arguments.hf_overrides,
    )
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def stamp_of(files: tuple[Path, ...]) -> object:
    """Differs whenever the files may have. Unlike the time of modification, no tool keeps ctime."""
    states = [file.stat() for file in files]
    if any(abs(time.time() - state.st_ctime) < SETTLING_S for state in states):
        return object()
    return tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in states)


def contents_of(name: str) -> str | None:
    """A digest of a model's files, or None if it is not a path on this machine."""
    if not (path := Path(name)).exists():
        return None
    # sentence-transformers keeps how a model pools in folders such as 1_Pooling.
    found = [*path.glob("*"), *path.glob("[0-9]_*/*")] if path.is_dir() else [path]
    files = tuple(sorted(f for f in found if f.suffix in MODEL_FILES and f.is_file()))
    return _digest_of(files, stamp_of(files))


def _version(name: str, revision: str | None, cache: str | None) -> str:
    if contents := contents_of(name):
        return contents
    for folder in (None, cache):
        config = try_to_load_from_cache(name, "config.json", folder, revision)
        if isinstance(config, str):
            return f"{name}@{Path(config).parent.name}"  # A snapshot is named after its commit.
    return f"{name}@{revision}"


@functools.lru_cache
def _digest_of(files: tuple[Path, ...], stamp: object) -> str:
    """It depends only on names and contents, so copies on different nodes match."""
    total_bytes = sum(file.stat().st_size for file in files)
    stride = PIECE_BYTES * math.ceil(total_bytes / READ_BYTES or 1)
    with ThreadPoolExecutor(READERS) as readers:
        digests = readers.map(functools.partial(_file_digest, stride=stride), files)
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _file_digest(file: Path, stride: int) -> bytes:
    """Hashes a piece at every `stride` bytes, and one at the start of every tensor."""
    size = file.stat().st_size
    digest = hashlib.sha256(ascii((file.name, size)).encode())
    with file.open("rb", buffering=0) as stream:
        if stride == PIECE_BYTES or size <= WHOLE_BYTES:
            return hashlib.file_digest(stream, lambda: digest).digest()
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        tensors = _tensor_starts(stream) if file.suffix == ".safetensors" else []
        for start in sorted({*range(0, size, stride), *tensors}):
            digest.update(os.pread(stream.fileno(), PIECE_BYTES, start))
    return digest.digest()


def _tensor_starts(stream: BinaryIO) -> list[int]:
    """From the file's header, since the safetensors library does not give offsets."""
    length = int.from_bytes(stream.read(8), "little")
    try:
        header = json.loads(stream.read(min(length, WHOLE_BYTES)))
    except ValueError:
        return []  # vLLM's loader will say what is wrong with the file.
    header.pop("__metadata__", None)
    return [8 + length + tensor["data_offsets"][0] for tensor in header.values()]
