"""Sorts the words of `paceline serve` into the model, API keys, and Paceline's and vLLM's flags.

Typer cannot do this. It gives an option one value, and knows nothing of vLLM's flags, so a second
key would be left behind among those, to be published as a model's name or quoted in an error.
No message here quotes a word that could be a key.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from actors.config.vllm_flags import API_KEY, is_flag, split_api_keys, values_at
from cluster.config import ConfigError


@dataclass
class ServeWords:
    positional: list[str] = field(default_factory=list)
    """The words that belong to no flag. Only the model should be among them."""
    own_flags: list[str] = field(default_factory=list)
    vllm_flags: list[str] = field(default_factory=list)
    key_lists: list[list[str]] = field(default_factory=list, repr=False)
    """The words after each use of `--api-key`."""
    note: str | None = None
    """Tells the user how words were read, if they could have been meant in two ways."""

    def for_typer(self) -> list[str]:
        keys = [f"--api-key={key}" for keys in self.key_lists for key in keys]
        return [*keys, *self.own_flags, "--", *self.positional, *self.vllm_flags]


def sort_words(words: Sequence[str], own_flags: Mapping[str, bool]) -> ServeWords:
    """`own_flags` has each of Paceline's flags, and whether it takes a value."""
    result = ServeWords()
    remaining = [word for word in words if word != "--"]
    while remaining:
        word = remaining.pop(0)
        name, equals, _ = word.partition("=")
        values = values_at(remaining, 0)
        if not is_flag(word):
            values = []
            result.positional.append(word)
        elif API_KEY.matches(word.partition(" ")[0]):
            result.key_lists.append(_keys([word, *values]))
        elif name in own_flags:
            values = remaining[: int(own_flags[name] and not equals)]
            if own_flags[name] and not equals and (not values or is_flag(values[0])):
                raise ConfigError(f"{name} needs a value.")
            result.own_flags += [word, *values]
        else:
            result.vllm_flags += [word, *values]
        del remaining[: len(values)]

    if len(result.positional) > 1:
        raise ConfigError(
            "Several words follow no flag, and only one can be the model. Put the model first, "
            "and write several keys as --api-key KEY KEY."
        )
    if not result.positional and "--model" not in (w.partition("=")[0] for w in result.own_flags):
        _find_model_among_keys(result)
    return result


def _keys(words: Sequence[str]) -> list[str]:
    try:
        keys = split_api_keys(words)[0]
    except ValueError as error:
        raise ConfigError(f"{error}.") from None
    if not all(map(str.strip, keys)):
        raise ConfigError("The key after --api-key is empty.")
    return keys


def _find_model_among_keys(words: ServeWords) -> None:
    """In `--api-key KEY WORD`, with the model named nowhere else, WORD may be the model.

    A wrong guess would either print a key, or let anyone in who knows the model's name. So WORD is
    the model only if this machine knows it as one, and a key only if it does not look like a model.
    """
    for keys in (keys for keys in words.key_lists if len(keys) > 1):
        if _is_known_model(keys[-1]):
            words.positional.append(keys.pop())
            words.note = "The last word after --api-key names a model, so it is served, not a key."
            return
        if "/" in keys[-1]:
            raise ConfigError(
                "The last word after --api-key looks like a model, but may be a key. "
                "If it is the model, put it first. If it is a key, give it an --api-key of its own."
            )
        words.note = "Every word after --api-key is taken as a key. To name a model, put it first."


def _is_known_model(word: str) -> bool:
    """The word may be a key, so no other machine is asked."""
    from huggingface_hub import errors, try_to_load_from_cache

    if re.match("(s3|gs|az)://", word) or os.path.exists(word):  # noqa: PTH110 - It never raises.
        return True
    repository = word.partition(":")[0]  # A GGUF model is written as `owner/name:quantization`.
    try:
        return isinstance(try_to_load_from_cache(repository, "config.json"), str)
    except (OSError, errors.HFValidationError):
        return False
