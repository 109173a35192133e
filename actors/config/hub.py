"""Turns a name on the Hugging Face Hub into the commit that it stands for."""

from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache


def is_on_hub(name: str) -> bool:
    """False for a path, a URL and a GGUF name, which only vLLM knows how to fetch."""
    return not (name.startswith(("/", ".", "~")) or ":" in name or Path(name).exists())


def commit_of(name: str, revision: str | None, file: str, token: str | None = None) -> str:
    """This machine's cache comes first, so a later commit to the repository changes nothing."""
    path = try_to_load_from_cache(name, file, revision=revision)
    if not isinstance(path, str):
        path = hf_hub_download(name, file, revision=revision, token=token)
    return Path(path).parent.name  # A snapshot's folder is named after its commit.
