"""What `paceline simulate` was asked, and the steps from there to its answer."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cluster.planning import estimator, output, planner, plot
from cluster.planning.output import PlanAnswer
from cluster.planning.planner import Outcome
from cluster.planning.pool import SimulationPool
from cluster.planning.profiles import BUILT_IN, fleet_groups, load_profile
from cluster.planning.traces.loading import LoadedTraces
from scheduler.simulation.capacity import Scenario
from scheduler.simulation.workload import Profile, Workload
from scheduler.targets import Targets


@dataclass(frozen=True)
class Question:
    """The command's options, less those for reading traces. Making one checks them."""

    fleet: str
    model: str | None
    tensor_parallel_size: int | None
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
        if self.tensor_parallel_size is not None and self.model is None:
            raise ValueError("--tensor-parallel-size needs --model.")
        if self.plot_path is not None:
            plot.check_path(self.plot_path)
        planner.policy_names(self.policies)
        fleet_groups(self.fleet)

    def answer(self, traces: LoadedTraces, as_json: bool) -> None:
        """Simulates, prints the table or the JSON, and draws the plot."""
        notes = list(traces.notes)
        fleet = self._replicas(notes)
        devices = list(dict.fromkeys(fleet))
        notes += self._too_long(traces.workload, devices)
        notes += self._about_classes(traces.workload)
        with output.progress() as show, SimulationPool(on_run=show) as pool:
            scenario = Scenario(
                traces.workload, fleet, self.targets, self.seed, self.mean_gap, pool.run
            )
            outcomes = self._outcomes(scenario, pool, notes)
            lines = pool.each(planner.across_rates, outcomes) if self.plot_path else []
        size = None if self.model is None else self.tensor_parallel_size or 1
        answer = PlanAnswer(self._model_name(devices), size, devices, outcomes, self.size, notes)
        (output.print_json if as_json else output.print_table)(answer)
        if self.plot_path is not None:
            plot.draw(answer.title, outcomes, lines, self.plot_path)

    def _replicas(self, notes: list[str]) -> list[Profile]:
        """A comparison of GPUs goes on without those that cannot run the model."""
        groups = fleet_groups(self.fleet)
        if self.model is None:
            return [profile for count, name in groups for profile in [load_profile(name)] * count]
        model = estimator.model_named(self.model)
        replicas, failures = [], []
        for count, gpu in [(count, estimator.gpu_named(name)) for count, name in groups]:
            try:
                profile = estimator.estimated_profile(model, gpu, self.tensor_parallel_size or 1)
                replicas += [profile] * count
            except estimator.EstimatorError as error:
                failures.append(str(error))
        if failures and not (self.size and replicas):
            raise estimator.EstimatorError("\n".join(dict.fromkeys(failures)))
        notes += failures
        return replicas

    def _outcomes(
        self, scenario: Scenario, pool: SimulationPool, notes: list[str]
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
        outcomes = (outcome for outcome in found if outcome)
        return sorted(outcomes, key=lambda o: (names.index(o.name), len(o.scenario.fleet)))

    def _model_name(self, devices: Sequence[Profile]) -> str:
        if self.model is not None:
            return estimator.model_named(self.model)
        names = (
            "a generic 8B model" if d.name in BUILT_IN else f"the model behind {d.name}"
            for d in devices
        )
        return " and ".join(dict.fromkeys(names))

    def _about_classes(self, workload: Workload) -> Iterator[str]:
        counts = Counter(request.service_class for request in workload.requests)
        if unknown := sorted(counts.keys() - {"", *self.targets.class_names}):
            names = ", ".join(repr(name[:40]) for name in unknown[:5])
            yield f"No --config defines the class {names}, so it gets the default's targets."
        if count := sum(n for name, n in counts.items() if self.targets.is_best_effort(name)):
            yield f"{count:,} requests are best-effort. They are served, and not judged."

    def _too_long(self, workload: Workload, devices: Sequence[Profile]) -> Iterator[str]:
        lengths = [request.prompt_tokens + request.output_tokens for request in workload.requests]
        for device in devices:
            if count := sum(length > device.kv_tokens for length in lengths):
                yield (
                    f"{count:,} requests are longer than the {device.kv_tokens:,} tokens of KV "
                    f"cache on one {device.name} replica, and cannot be served there."
                )
        context = self.model and estimator.context_tokens(self.model)
        if context and (count := sum(length > context for length in lengths)):
            yield (
                f"{count:,} requests are longer than the model's context of {context:,} tokens. "
                "They are simulated, but a server refuses them unless its context is extended."
            )
