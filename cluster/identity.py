"""Settles which commit of each model and adapter is served, once, for all the actors."""

import logging

from actors.config.hub import commit_of, is_on_hub
from actors.config.vllm_flags import HF_TOKEN, REVISION, TOKENIZER, TOKENIZER_REVISION
from cluster.config import Config

logger = logging.getLogger(__name__)


def pinned(model: Config) -> Config:
    """One model's configuration, with a commit in place of each branch or tag."""
    flags, token = [*model.vllm_args], HF_TOKEN.value(model.vllm_args) or None
    revision = REVISION.value(flags)
    if commit := _commit(model.model, revision, "config.json", token):
        if (tokenizer := TOKENIZER.value(flags)) and is_on_hub(tokenizer):
            # vLLM would otherwise look for the model's commit in the tokenizer's repository.
            own = TOKENIZER_REVISION.value(flags) or revision or "main"
            own = _commit(tokenizer, own, "tokenizer_config.json", token) or own
            flags += [TOKENIZER_REVISION.name, own]
        flags += [REVISION.name, commit]
    adapters = dict(model.adapters)
    for name, source in model.adapters.items():
        repository, _, wanted = source.partition("@")
        if commit := _commit(repository, wanted or None, "adapter_config.json", token):
            adapters[name] = f"{repository}@{commit}"
    return model.model_copy(update={"vllm_args": flags, "adapters": adapters})


def _commit(name: str, revision: str | None, file: str, token: str | None) -> str | None:
    if not is_on_hub(name):
        return None
    try:
        return commit_of(name, revision, file, token)
    except Exception as error:
        # The Hub's client raises errors of many kinds. The actors may yet reach the repository.
        logger.warning(
            "Each actor will choose its own commit of %s (%s).", name, type(error).__name__
        )
        return None
