"""The one reader of YAML files, and the flags that a file written for `vllm serve` stands for.

Every scalar but null stays the text that was typed, and the schema that takes it decides whether
it is a number. YAML's own guesses would turn the key 0123 into 83, and the name 1.10 into 1.1.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import YAMLError

from actors.config.vllm_flags import (
    API_KEY,
    REVISION,
    SERVED_MODEL_NAME,
    TOKENIZER,
    TOKENIZER_REVISION,
)

# What follows one of these flags is a name, even if it looks like a number or like `no`.
NAME_FLAGS = API_KEY, REVISION, SERVED_MODEL_NAME, TOKENIZER, TOKENIZER_REVISION
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TAG = "tag:yaml.org,2002:"


class YamlError(ValueError):
    """Says what is wrong and on which line. It quotes no value, since any may be an API key."""


class _Unquoted(str):
    """Text that had no quotes, and so is a switch or a number wherever a flag needs one."""


class _AsTyped(SafeConstructor):
    def construct_text(self, node: ScalarNode) -> str:
        text: str = self.construct_scalar(node)
        return text if node.style else _Unquoted(text)

    def flatten_mapping(self, node: MappingNode) -> None:
        """The library looks for repeated keys only in mappings that have no `<<`."""
        own = [pair for pair in node.value if pair[0].tag != f"{_TAG}merge"]
        if len(own) < len(node.value):
            self.construct_mapping(MappingNode(node.tag, own, node.start_mark))
        super().flatten_mapping(node)


for _kind in ("str", "int", "float", "bool", "timestamp", "value"):
    _AsTyped.add_constructor(_TAG + _kind, _AsTyped.construct_text)


def parse_yaml(saved: bytes) -> Any:
    """Gives dictionaries, lists, text and None. JSON is YAML too."""
    # Its parser in C, if that is installed, refuses `{model: s3://bucket}` for the colon.
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _AsTyped
    reader.composer.warn_double_anchors = False  # The warning would quote the lines.
    try:
        document = reader.load(saved)
        json.dumps(document)  # It refuses sets, bytes and lists that hold themselves.
    except DuplicateKeyError as error:
        setting = re.match(r'found duplicate key "([a-z_-]+)" ', error.problem)
        named = f"`{setting[1]}`" if setting else "a name"
        raise YamlError(f"line {error.problem_mark.line + 1} repeats {named}") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"at line {mark.line + 1}" if mark else "in UTF-8"
        raise YamlError(f"it is not valid YAML or JSON {cause}") from None
    except (AssertionError, RecursionError, TypeError, ValueError):
        raise YamlError("it must hold only text, lists and `key: value` lines") from None
    return document


def as_flags(values: Mapping[Any, Any]) -> list[str]:
    """The command line that these keys of a file for `vllm serve --config` stand for."""
    words = []
    for key, value in values.items():
        # After a dot comes a key of the flag's JSON value, which keeps its underscores.
        name, dot, inner = str(key).partition(".")
        flag = f"--{name.replace('_', '-')}{dot}{inner}"
        if API_KEY.matches(flag):
            keys = value if isinstance(value, list) else [value]
            if not keys or not all(isinstance(k, str) and k.strip() for k in keys):
                raise YamlError(f"`{key}` is empty, and must be a key or a list of keys")
            words += [f"--api-key={k}" for k in keys]
        elif value not in (None, []):
            words += _words(flag, value)
    return words


def _words(flag: str, value: object) -> list[str]:
    is_name = any(named.matches(flag) for named in NAME_FLAGS)
    if isinstance(switch := _for_json(value), bool) and not is_name:
        if "." in flag:
            return [flag, json.dumps(switch)]
        return [flag if switch else flag.replace("--", "--no-", 1)]
    items = value if isinstance(value, list) else [value]
    return [flag, *(str(i) if isinstance(i, str) else json.dumps(_for_json(i)) for i in items)]


def _for_json(value: object) -> object:
    """JSON needs types. What it would not itself read as a number, such as 0123, stays text."""
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    if isinstance(value, _Unquoted):
        with contextlib.suppress(ValueError):
            return json.loads(re.sub(r"(?<=\d)_(?=\d{3}(\b|_))", "", re.sub(r"^\.", "0.", value)))
        return SWITCHES.get(value.lower(), value)
    return value
