"""Reads `--config`: Paceline's own format, or a file written for `vllm serve`."""

from collections import Counter
from pathlib import Path
from typing import Any

from actors.config.yaml_files import YamlError, as_flags, parse_yaml
from cluster.config import Config, ConfigError, refuse_empty_keys


def read_config(path: Path) -> dict[str, Any]:
    """Numbers and switches are still text here. `validate` reads them."""
    try:
        values = parse_yaml(path.read_bytes())
        if not isinstance(values, dict | None):
            raise YamlError("it must hold settings, as `key: value` lines")
        if not values or "version" not in values:
            return _from_vllm(values or {})
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except YamlError as error:
        raise ConfigError(f"{path} cannot be used: {error}.") from None
    refuse_empty_keys(values)
    return values


def _from_vllm(values: dict[Any, Any]) -> dict[str, Any]:
    """With no `version`, a key that is not Paceline's is the name of a vLLM flag."""
    names = {key: str(key).replace("-", "_") for key in values}
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise YamlError(f"it has `{twice[0]}` twice, with dashes and with underscores")
    own = {name: values[key] for key, name in names.items() if name in Config.model_fields}
    flags = as_flags({key: values[key] for key, name in names.items() if name not in own})
    refuse_empty_keys(own)
    settings = {name: value for name, value in own.items() if value is not None}
    if flags and isinstance(listed := settings.get("vllm_args", []), list):
        settings["vllm_args"] = [*flags, *listed]
    return settings
