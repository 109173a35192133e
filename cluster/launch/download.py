"""Fetches the model before any actor needs it, where progress and mistakes can be shown."""

import fnmatch
import os
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache

from actors.config.vllm_flags import DOWNLOAD_DIR, HF_TOKEN, LOAD_FORMAT, REVISION
from cluster.config import Config, ConfigError

SUPPORT_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")


def model_exists(name: str) -> bool:
    """The name may be an API key, so the Hub is asked only about one of the form `owner/name`."""
    if "://" in name or os.path.exists(name):  # noqa: PTH110 - `Path` raises on a long name.
        return True
    repository = name.partition(":")[0]  # A GGUF model is written as `owner/name:quantization`.
    try:
        if isinstance(try_to_load_from_cache(repository, "config.json"), str):
            return True
        return "/" in repository and HfApi().repo_exists(repository)
    except (OSError, errors.HTTPError, errors.HFValidationError):
        return False


def missing_folder(model: str) -> str | None:
    """What to tell the user, if the name can only be a path and nothing is there."""
    missing = model.startswith(("/", ".", "~")) and ":" not in model and not Path(model).exists()
    return f"There is no model at {model}." if missing else None


def fetch_model(config: Config) -> None:
    """Does nothing for a model that is already on disk, or that only vLLM knows how to fetch."""
    model, flags = config.model, config.vllm_args
    if Path(model).exists() or "://" in model or ":" in model:
        return
    if fault := missing_folder(model):
        raise ConfigError(fault)
    revision, token = REVISION.value(flags), HF_TOKEN.value(flags) or None
    if isinstance(try_to_load_from_cache(model, "config.json", revision=revision), str):
        return
    try:
        files = HfApi(token=token).list_repo_files(model, revision=revision)
        wanted = [name for pattern in SUPPORT_FILES for name in fnmatch.filter(files, pattern)]
        if not DOWNLOAD_DIR.value(flags) and not LOAD_FORMAT.value(flags):
            wanted += fnmatch.filter(files, "model*.safetensors")
        # config.json comes last, because its presence marks the download as complete. Files are
        # fetched one by one, because `snapshot_download` fails on mirrors that cannot list commits.
        for name in sorted(wanted, key=lambda name: name == "config.json"):
            # sentence-transformers keeps how a model pools in folders such as 1_Pooling.
            if "/" not in name or fnmatch.fnmatch(name, "[0-9]_*/*"):
                hf_hub_download(model, name, revision=revision, token=token)
    except errors.GatedRepoError:
        raise ConfigError(f"{model} is gated. Accept its terms, and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"{model} has no revision {revision!r}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ConfigError(
            f"{model!r} is neither a folder nor a model on Hugging Face. "
            "Check the name, or set HF_TOKEN if it is private."
        ) from None
    except (OSError, errors.HTTPError) as error:
        raise ConfigError(f"{model!r} is not here, and cannot be fetched: {error}") from None
