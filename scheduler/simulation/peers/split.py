"""A fleet that is split: some replicas only compute prompts, and send the caches to the others.

As with vLLM's NIXL connector, the replica that decodes gives the first token. The split is given
the benefit of each doubt: transfers never wait for each other, they hold no blocks at either end,
and a stream that is preempted gets its cache again for nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.scoring import Judge, Score
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.sessions import SessionWorkload
from scheduler.simulation.workload import Profile, Workload
from scheduler.targets import Targets, yardstick_ms


@dataclass(frozen=True)
class Split:
    prefill_replicas: int
    prefill: Routed | Paceline
    decode: Routed | Paceline
    fastest_prefill: bool = True
    """On a mixed fleet, whether the fastest replicas compute prompts, or the slowest."""

    def __str__(self) -> str:
        which = "" if self.fastest_prefill else "slowest "
        return (
            f"{self.prefill_replicas} {which}for prefill ({self.prefill}), the rest ({self.decode})"
        )

    def run(
        self,
        workload: Workload | SessionWorkload,
        fleet: Sequence[Profile],
        targets: Targets,
        score: Judge,
        seed: int,
    ) -> None:
        """Nothing flows back from decoding to prefill, so the two pools can run in turn."""
        assert isinstance(workload, Workload) and isinstance(score, Score)
        ordered = sorted(fleet, key=lambda p: yardstick_ms(p.step_time))
        ordered = ordered if self.fastest_prefill else ordered[::-1]
        senders, receivers = ordered[: self.prefill_replicas], ordered[self.prefill_replicas :]
        prompts = score.of_prefill(workload, fleet, targets)
        self.prefill.run(workload, senders, targets, prompts, seed)
        if prompts.open:
            return  # Too many prompts were late for the run to be worth finishing.

        token_ms, arrivals = max(profile.transfer_token_ms for profile in fleet), []
        for prompt, job in zip(prompts.jobs, score.jobs, strict=True):
            if not prompt.generated:
                score.refuse(job)
                continue
            tokens = job.request.prompt_tokens
            job.request = job.request._replace(prefix_keys=(), cached_tokens=tokens - 1)
            job.handed_over = True
            arrivals.append((prompt.first_token_ms + tokens * token_ms, job))
        score.postpone(arrivals)
        if arrivals:
            self.decode.run(workload, receivers, targets, score, seed)
