"""`paceline serve --check`: every fault that can be found without weights, a device or a port."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from actors.config.settings import StartupError
from actors.gateway.access import key_faults
from actors.gateway.key_files import listed_keys
from cluster.config import ConfigError, validate
from cluster.launch.download import missing_folder
from cluster.launch.flag_check import FlagCheck, sections


def faults_of(values: Mapping[str, Any]) -> list[str]:
    """Each part is checked as far as it can be read, so that one fault hides no other."""
    with FlagCheck(values, with_models=True) as flag_check:
        return [*_config_faults(values), *_file_faults(values), *flag_check.faults()]


def _config_faults(values: Mapping[str, Any]) -> list[str]:
    try:
        config = validate(values)
        return key_faults(listed_keys(config.api_keys, config.api_keys_file))
    except StartupError as error:
        return [str(error)]
    except ConfigError as error:
        # pydantic compares settings with one another only once each is valid alone.
        rest = {name: value for name, value in values.items() if name not in error.settings}
        return error.faults + (_config_faults(rest) if len(rest) < len(values) else [])


def _file_faults(values: Mapping[str, Any]) -> list[str]:
    faults = []
    for section in (values, *sections(values, "models")):
        if isinstance(model := section.get("model"), str) and (fault := missing_folder(model)):
            faults.append(fault)
    if isinstance(name := values.get("request_log"), str):
        log = Path(name).expanduser()
        if log.is_dir() or not os.access(log if log.exists() else log.parent, os.W_OK):
            faults.append(f"Cannot write the request log {log}.")
    return faults
