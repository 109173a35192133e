"""Identifies a LoRA adapter by its contents, and finds its files."""

import hashlib
from pathlib import Path

from huggingface_hub import errors, hf_hub_download
from vllm.lora.request import LoRARequest

from actors.engine.fingerprint import sample_of
from actors.hub import commit_of, is_on_hub

CONFIG_FILE = "adapter_config.json"


def identify(name: str, source: str) -> LoRARequest:
    """The same on every gateway. `source` is a folder, or a repository with an optional @REVISION.

    The path ends in #VERSION. vLLM hashes it into every block, so versions share no prefix.
    """
    repository, _, revision = source.partition("@")
    if is_on_hub(repository) and not Path(source).exists():
        source, version = repository, commit_of(repository, revision or None, CONFIG_FILE)
    else:
        source = str(Path(source).expanduser().absolute())
        version = _folder_version(Path(source))
    digest = hashlib.blake2b(ascii((name, version)).encode(), digest_size=4).digest()
    # vLLM keeps ids as signed 32-bit numbers, and 0 stands for the base model.
    return LoRARequest(name, int.from_bytes(digest) // 2 or 1, f"{source}#{version}")


def source_of(adapter: LoRARequest) -> str:
    source: str = adapter.lora_path.rpartition("#")[0]
    return source


def folder_of(adapter: LoRARequest) -> str:
    """This blocks for a download. It fails if a folder no longer holds that version."""
    source, _, version = adapter.lora_path.rpartition("#")
    if not source.startswith("/"):
        try:
            hf_hub_download(source, "adapter_model.safetensors", revision=version)
        except errors.EntryNotFoundError:
            hf_hub_download(source, "adapter_model.bin", revision=version)
        return str(Path(hf_hub_download(source, CONFIG_FILE, revision=version)).parent)
    if _folder_version(Path(source)) != version:
        raise ValueError("its files have just changed, or differ between nodes")
    return str(source)


def _folder_version(folder: Path) -> str:
    if not (folder / CONFIG_FILE).is_file():
        raise FileNotFoundError(f"there is no {CONFIG_FILE} in {folder}")
    return sample_of(folder)[:32]
