"""Identifies a LoRA adapter by its contents, and fetches its files."""

import functools
import hashlib
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import errors, hf_hub_download
from vllm.lora.request import LoRARequest

from actors.config.hub import commit_of, is_on_hub
from actors.engine.fingerprint import stamp_of

CONFIG_FILE = "adapter_config.json"
# vLLM reads the first of these that there is, and no other file but the config.
WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt"


def refusal(name: str, cause: Exception | str) -> str:
    """What the clients of an adapter are told, whichever actor has found the fault."""
    bare = isinstance(cause, Exception) and not str(cause)  # As from an `assert` of vLLM's.
    return f"The adapter {name} cannot be loaded: {repr(cause) if bare else cause}"


def refused_in(message: str) -> str | None:
    """The adapter that an error's message names, if `refusal` wrote it."""
    found = re.match("The adapter (.+?) cannot be loaded: ", message)
    return found[1] if found else None


def identify(name: str, source: str, token: str | None = None) -> LoRARequest:
    """The same on every gateway. `source` is a folder, or a repository with an optional @REVISION.

    The path ends in #VERSION. vLLM hashes it into every block, so versions share no prefix.
    """
    repository, _, revision = source.partition("@")
    if is_on_hub(repository) and not Path(source).exists():
        try:
            version = commit_of(repository, revision or None, CONFIG_FILE, token)
        except Exception as error:  # The Hub's client raises errors of many kinds.
            raise FileNotFoundError(
                f"there is no folder {source}, and the Hugging Face Hub gave no adapter of that "
                f"name ({type(error).__name__})."
            ) from error
        source = repository
    else:
        source = str(Path(source).expanduser().absolute())
        files = _files_in(Path(source))
        version = _known_version(files, stamp_of(files))
    digest = hashlib.blake2b(ascii((name, version)).encode(), digest_size=4).digest()
    # vLLM keeps ids as signed 32-bit numbers, and 0 stands for the base model.
    return LoRARequest(name, int.from_bytes(digest) // 2 or 1, f"{source}#{version}")


def source_of(adapter: LoRARequest) -> str:
    source: str = adapter.lora_path.rpartition("#")[0]
    return source


def private_copy(adapter: LoRARequest, token: str | None = None) -> TemporaryDirectory[str]:
    """A folder with that very version. This blocks, and fails if the source no longer has it.

    Weights are read through a memory map. Overwriting the user's own file would change those of a
    loaded adapter, and shortening it would kill the reader with SIGBUS.
    """
    source, _, version = adapter.lora_path.rpartition("#")
    is_folder = source.startswith("/")
    files = _files_in(Path(source)) if is_folder else _download(source, version, token)
    copy = TemporaryDirectory(prefix="paceline-adapter-")
    try:
        copies = tuple(shutil.copyfile(file, Path(copy.name, file.name)) for file in files)
        if is_folder and _version(copies) != version:
            raise ValueError("its files have just changed, or differ between nodes.")
    except BaseException:
        copy.cleanup()
        raise
    return copy


def weights_in(folder: Path) -> Path:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"there is no {WEIGHT_FILES[0]} in {folder}.")


def _files_in(folder: Path) -> tuple[Path, ...]:
    if not (folder / CONFIG_FILE).is_file():
        raise FileNotFoundError(f"there is no {CONFIG_FILE} in {folder}.")
    return folder / CONFIG_FILE, weights_in(folder)


def _download(repository: str, commit: str, token: str | None) -> tuple[Path, ...]:
    fetch = functools.partial(hf_hub_download, repository, revision=commit, token=token)
    config = Path(fetch(CONFIG_FILE))
    for name in WEIGHT_FILES:
        try:
            return config, Path(fetch(name))
        except errors.EntryNotFoundError:
            continue
    raise FileNotFoundError(f"the Hugging Face Hub gave no {WEIGHT_FILES[0]} for {repository}.")


@functools.lru_cache(maxsize=1 << 14)
def _known_version(files: tuple[Path, ...], stamp: object) -> str:
    """Gateways ask every few seconds, and read the files again only when `stamp` changes."""
    return _version(files)


def _version(files: tuple[Path, ...]) -> str:
    version = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            version.update(hashlib.file_digest(stream, "sha256").digest())
    return version.hexdigest()[:32]
