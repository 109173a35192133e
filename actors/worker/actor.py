"""The worker actor: one for each node of a replica."""

from ray.serve.handle import DeploymentHandle

from actors.common.messages import ModelTerms
from actors.common.ray_compat import prepare_replica
from actors.common.replica import place_in_gang
from actors.config.settings import EngineSettings, Timeouts
from actors.worker.gang import Follower
from actors.worker.leader import Leader


class WorkerActor:
    async def __init__(  # type: ignore[misc]
        self,
        group: str,
        settings: EngineSettings,
        timeouts: Timeouts,
        admission: DeploymentHandle,
        model: ModelTerms = ModelTerms(),  # noqa: B008
    ) -> None:
        prepare_replica()
        node, first = place_in_gang()
        if node:
            await (follower := Follower(timeouts)).start(node, first)
            self._role: Leader | Follower = follower
        else:
            await (leader := Leader(settings, timeouts)).start(group, admission, model)
            self._role = leader

    async def check_health(self) -> None:
        self._role.background.check()

    async def wake(self) -> None:
        """A call that waits for a replica makes Serve scale a deployment up from zero."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"demand": self._role.demand, "gives_way": float(self._role.gives_way)}

    async def __del__(self) -> None:
        """Serve's graceful stop."""
        if hasattr(self, "_role"):
            await self._role.drain()
