"""Keeps `paceline serve --ray-address` from replacing or deleting anyone else's application."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator

from actors.common import ray_compat
from actors.config.settings import StartupError

# Names of actors are unique within a Ray namespace, so every launch joins the same one.
NAMESPACE = "paceline"
LOCK_NAME = "deploying"
OWNER_VARIABLE = "PACELINE_LAUNCH_ID"
RETRY_S = 0.5


class OwnedApplication:
    """One launch's Serve application, whose deployments all carry that launch's random id."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._launch_id = uuid.uuid4().hex

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that mark a deployment as this launch's."""
        return {OWNER_VARIABLE: self._launch_id}

    @contextlib.contextmanager
    def claim_name(self, announce: Callable[[str], None]) -> Iterator[None]:
        """Refuses a name that is in use. No other launch can deploy until the context is left."""
        from ray import serve

        while True:
            with _deployment_lock(announce):
                existing = serve.status().applications.get(self._name)
                if existing is None:
                    yield
                    return
            if existing.status != "DELETING":
                raise StartupError(
                    f"This Ray cluster already has an application named {self._name!r}. "
                    "Choose another name with --name, or stop that application first."
                )
            # Serve ends this wait, by killing the actors that outlast their drain time.
            announce(f"Waiting for the previous {self._name!r} to stop")
            time.sleep(RETRY_S)

    def is_deployed(self) -> bool:
        """False once the application is gone, or `serve deploy` or `serve.run` has replaced it."""
        environments = ray_compat.deployment_environments(self._name)
        if environments is None:
            return False
        return all(env.get(OWNER_VARIABLE) == self._launch_id for env in environments)

    def delete(self) -> None:
        if self.is_deployed():
            ray_compat.start_deleting(self._name)


@contextlib.contextmanager
def _deployment_lock(announce: Callable[[str], None]) -> Iterator[None]:
    """Serve cannot deploy only if a name is free, so launches take turns to look and deploy.

    The lock is a named actor. Ray lets only one exist, and removes it if its driver dies.
    """
    import ray

    @ray.remote(num_cpus=0)
    class DeploymentLock:
        pass

    while True:
        try:
            lock = DeploymentLock.options(name=LOCK_NAME).remote()  # type: ignore[attr-defined]
            break
        except ray.exceptions.ActorAlreadyExistsError:
            announce("Waiting for another `paceline serve` to deploy")
            time.sleep(RETRY_S)
    try:
        yield
    finally:
        ray.kill(lock)
