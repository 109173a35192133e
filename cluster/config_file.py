"""Reads `--config`: Paceline's own format, or a file written for `vllm serve`."""

import json
from pathlib import Path
from typing import Any

import yaml

from cluster.config import Config, ConfigError


def read_config(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        # Its full text quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{path} is not valid YAML or JSON{where}.") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold settings, as `key: value` lines.")
    return values if "version" in values else _from_vllm(values)


def _from_vllm(values: dict[Any, Any]) -> dict[str, Any]:
    """With no `version`, a key that is not Paceline's is the name of a vLLM flag."""
    settings: dict[str, Any] = {}
    flags: list[str] = []
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name in Config.model_fields:
            settings[name] = value
        elif name == "api_key":
            keys = value if isinstance(value, list) else [value]
            settings["api_keys"] = [{"key": str(key)} for key in keys]
        elif value is not None:
            flags += _flag(name.replace("_", "-"), value)
    if flags and isinstance(own := settings.get("vllm_args", []), list):
        settings["vllm_args"] = [*flags, *own]
    return settings


def _flag(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    return [f"--{name}", json.dumps(value, default=str) if isinstance(value, dict) else str(value)]
