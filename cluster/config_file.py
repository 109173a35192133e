"""Reads `--config`: Paceline's own format, or a file written for `vllm serve`."""

import json
from pathlib import Path
from typing import Any

import yaml

from actors.vllm_flags import API_KEY
from cluster.config import Config, ConfigError


class _Loader(yaml.SafeLoader):
    """Reads an API key as it was typed. YAML would otherwise turn the key 0123 into 83."""

    def construct_document(self, node: yaml.Node) -> Any:
        for name, value in _entries(node):
            if API_KEY.matches(f"--{name}"):
                keys = _items(value)
            elif name in ("api_keys", "api-keys"):
                keys = [key for item in _items(value) for n, key in _entries(item) if n == "key"]
            else:
                continue
            for key in keys:
                if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":null"):
                    key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_document(node)


def _entries(node: yaml.Node) -> list[tuple[object, yaml.Node]]:
    return [(k.value, v) for k, v in node.value] if isinstance(node, yaml.MappingNode) else []


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def read_config(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        # PyYAML's own message quotes the line, which may hold an API key.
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
            if value is not None:
                settings[name] = value
        elif API_KEY.matches(f"--{name}"):
            flags += _key_flags(value)
        elif value not in (None, []):
            # After a dot comes a key of the flag's JSON value, which keeps its underscores.
            flag, dot, inner = str(key).partition(".")
            flags += _flag(flag.replace("_", "-") + dot + inner, value)
    if flags and isinstance(own := settings.get("vllm_args", []), list):
        settings["vllm_args"] = [*flags, *own]
    return settings


def _key_flags(value: object) -> list[str]:
    """`Config` moves these to `api_keys`, after any that the file lists there."""
    keys = value if isinstance(value, list) else [value]
    if not all(isinstance(key, str) for key in keys):
        raise ConfigError("api-key must be a key or a list of keys.")
    return [f"--api-key={key}" for key in keys]


def _flag(name: str, value: object) -> list[str]:
    if isinstance(value, bool) and "." in name:
        return [f"--{name}", json.dumps(value)]
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    return [f"--{name}", json.dumps(value, default=str) if isinstance(value, dict) else str(value)]
