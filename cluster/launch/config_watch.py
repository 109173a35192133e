"""Notices when the adapters or aliases in `paceline serve`'s configuration file change."""

from pathlib import Path

from cluster.config import Config, ConfigError, validate
from cluster.config_file import read_config


class ConfigWatch:
    """Holds the configuration that is running. Every other change to the file awaits a restart."""

    def __init__(self, path: Path, config: Config) -> None:
        self._path = path
        self._config = config
        self._saved_ns = self._stamp()

    def changed(self) -> Config | None:
        """Raises `ConfigError` once for each saved file that cannot be used."""
        before_ns, self._saved_ns = self._saved_ns, self._stamp()
        if self._saved_ns in (before_ns, None):
            return None
        # An editor may empty a file just before it writes it.
        if not (saved := read_config(self._path)):
            return None
        running = dict(self._config) | {"aliases": saved.get("aliases") or {}}
        if self._config.models:
            models = saved.get("models")
            if not isinstance(models, dict) or not all(
                isinstance(m, dict) for m in models.values()
            ):
                raise ConfigError("models must give each model's settings by its name.")
            running["models"] = {
                name: dict(model)
                | {"adapters": models.get(name, dict(model)).get("adapters") or {}}
                for name, model in self._config.models.items()
            }
        else:
            running["adapters"] = saved.get("adapters") or {}
        previous, self._config = self._config, validate(running)
        return None if dict(previous) == dict(self._config) else self._config

    def _stamp(self) -> int | None:
        """None for a pipe, which can be read only once, and while an editor replaces the file."""
        try:
            return self._path.stat().st_mtime_ns if self._path.is_file() else None
        except OSError:
            return None
