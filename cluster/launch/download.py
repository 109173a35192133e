"""Fetches the model before any actor needs it, where progress and mistakes can be shown."""

import fnmatch
from pathlib import Path

import httpx
from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache

from cluster.config import Config, ConfigError, vllm_flag

SUPPORT_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")


def fetch_model(config: Config) -> None:
    """Leaves alone what is already here, and whatever only vLLM knows how to load."""
    model, flags = config.model, config.vllm_args
    if Path(model).exists() or "://" in model or ":" in model:
        return
    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"There is no model at {model}.")
    revision, token = vllm_flag(flags, "--revision"), vllm_flag(flags, "--hf-token")
    if isinstance(try_to_load_from_cache(model, "config.json", revision=revision), str):
        return
    try:
        files = HfApi(token=token).list_repo_files(model, revision=revision)
        wanted = [name for pattern in SUPPORT_FILES for name in fnmatch.filter(files, pattern)]
        if not vllm_flag(flags, "--download-dir") and not vllm_flag(flags, "--load-format"):
            wanted += fnmatch.filter(files, "model*.safetensors")
        # The config comes last, so that a download cut short is not taken for a whole one.
        # File by file, since some mirrors cannot list a commit, which a snapshot needs.
        for name in sorted(wanted, key=lambda name: name == "config.json"):
            if "/" not in name:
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
    except (OSError, httpx.HTTPError) as error:
        raise ConfigError(f"{model!r} is not here, and cannot be fetched: {error}") from None
