"""What `paceline simulate` was asked, and the steps from there to its answer."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cluster.planning import output, planner, plot
from cluster.planning.fleet import Fleet
from cluster.planning.output import PlanAnswer
from cluster.planning.planner import Outcome
from cluster.planning.pool import SimulationPool
from cluster.planning.traces.loading import LoadedTraces
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.workload import Workload
from scheduler.targets import Targets


@dataclass(frozen=True)
class Question:
    """The command's options, less those for the fleet and the traces. Making one checks them."""

    policies: Sequence[str]
    rate_rps: float | None
    capacity: bool
    size: bool
    targets: Targets
    mean_gap: bool
    seed: int
    plot_path: Path | None

    def __post_init__(self) -> None:
        if self.capacity and (self.rate_rps is not None or self.size):
            raise ValueError(f"Give {'--size' if self.size else '--rate'} or --capacity, not both.")
        if self.size and self.plot_path is not None:
            raise ValueError("--plot draws one fleet. Give it the --fleet that --size finds.")
        if self.plot_path is not None:
            plot.check_path(self.plot_path)
        if "sticky" in planner.policy_names(self.policies):
            raise ValueError("The policy sticky needs a trace of sessions.")
        if self.size and "split" in planner.policy_names(self.policies):
            raise ValueError("A split is tuned for one fleet. Give it --fleet, and not --size.")

    def answer(self, fleet: Fleet, traces: LoadedTraces, as_json: bool) -> None:
        """Simulates, prints the table or the JSON, and draws the plot."""
        workload, notes = traces.workload, [*fleet.notes, *traces.notes]
        if "split" in planner.policy_names(self.policies):
            if len(fleet.replicas) < 2:
                raise ValueError("A split needs two replicas or more in --fleet.")
            if not all(profile.transfer_token_ms for profile in fleet.replicas):
                notes.append("A profile does not say what a token takes, so its transfer is free.")
        if not fleet.caches_prefixes:
            uncached = [r._replace(prefix_keys=(), cached_tokens=0) for r in workload.requests]
            workload = Workload(uncached)
            notes.append("Prefix caching is off, so every prompt is prefilled whole.")
        notes += self._about_caches(workload, fleet)
        notes += self._about_classes(workload)
        with (
            output.progress() as show,
            SimulationPool(on_run=lambda trial: show(f"{trial.rate_rps:,.3g} requests/s")) as pool,
        ):
            scenario = Scenario(
                workload, fleet.replicas, self.targets, self.seed, self.mean_gap, pool.run
            )
            outcomes = self._outcomes(scenario, fleet, pool, notes)
            lines = pool.each(planner.across_rates, outcomes) if self.plot_path else []
            bound = planner.what_binds(outcomes[0], self.size)
        answer = PlanAnswer(fleet, outcomes, self.size, bound, notes)
        (output.print_json if as_json else output.print_table)(answer)
        if self.plot_path is not None:
            plot.draw(answer.title, outcomes, lines, self.plot_path)

    def _outcomes(
        self, scenario: Scenario, fleet: Fleet, pool: SimulationPool, notes: list[str]
    ) -> list[Outcome]:
        default = ["paceline"] if self.size else planner.DEFAULT_POLICIES
        names = planner.policy_names(self.policies or default)
        rate_rps = self.rate_rps or scenario.workload.rate_rps
        if self.capacity:
            return pool.each(lambda name: planner.at_capacity(scenario, name), names)
        if not self.size:
            return pool.each(lambda name: planner.at_rate(scenario, name, rate_rps), names)

        pairs = list(itertools.product(dict.fromkeys(scenario.fleet), names))
        found = pool.each(lambda pair: planner.sized(scenario, pair[0], pair[1], rate_rps), pairs)
        notes += [
            f"Under {name}, no number of {device.name} replicas that was tried meets the targets "
            f"at {rate_rps:,.2f} requests/s. Relax --gap-ms or --ttft-ms, or use faster replicas."
            for (device, name), outcome in zip(pairs, found, strict=True)
            if outcome is None
        ]
        if not any(found):
            raise ValueError("\n".join(["No fleet was found.", *notes]))
        return sorted(
            filter(None, found),
            key=lambda o: (
                names.index(o.name),
                fleet.gpus(o.scenario.fleet) or len(o.scenario.fleet),
            ),
        )

    def _about_classes(self, workload: Workload) -> Iterator[str]:
        counts = Counter(request.service_class for request in workload.requests)
        if unknown := sorted(counts.keys() - {"", *self.targets.class_names}):
            names = ", ".join(repr(name[:40]) for name in unknown[:5])
            yield f"No --config defines the class {names}, so it gets the default's targets."
        if count := sum(n for name, n in counts.items() if self.targets.is_best_effort(name)):
            yield f"{count:,} requests are best-effort. They are served, and not judged."

    def _about_caches(self, workload: Workload, fleet: Fleet) -> Iterator[str]:
        lengths = [request.prompt_tokens + request.output_tokens for request in workload.requests]
        for name, (profile, *_) in fleet.devices.items():
            context, kv_tokens = profile.max_model_len, profile.kv_tokens
            fits = f", and its context is {context:,}" if context else ""
            part = "rank" if profile.ranks > 1 else "replica"
            yield f"The KV cache of one {name} {part} holds {kv_tokens:,} tokens{fits}."
            if context and context > kv_tokens:
                yield (
                    f"vLLM does not start on {name} with a cache below the context. "
                    "Lower --max-model-len, or set it to auto."
                )
            if count := sum(length > kv_tokens for length in lengths):
                yield (
                    f"{count:,} requests are longer than that cache, and cannot be served there. "
                    "--max-model-len leaves such requests out."
                )
