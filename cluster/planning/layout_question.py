"""`paceline simulate --gpus`: which way to lay a model out on that many GPUs carries the most."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from cluster.planning import estimator, output
from cluster.planning.checkpoint import Checkpoint, EstimatorError
from cluster.planning.deployment import Deployment
from cluster.planning.flags import EngineFlags, flag_name
from cluster.planning.fleet import DEFAULT_GPU, Fleet, build_fleet
from cluster.planning.pool import SimulationPool
from cluster.planning.traces.collector import Served
from cluster.planning.traces.loading import LoadedTraces
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Scenario, Trial

# Layouts that are closer than this are as good as each other, and finer steps take longer.
TOLERANCE = 0.03
MOST_REPLICA_GPUS = 64
SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
LAYOUT_FLAGS = (*SIZES, "enable_expert_parallel", "nnodes", "data_parallel_size_local")


def layouts(gpus: int, node_gpus: int, has_experts: bool) -> Iterator[EngineFlags]:
    """Every usual way to make a replica of a power of two GPUs, the plainest first."""
    for size in (2**n for n in range(min(gpus, MOST_REPLICA_GPUS).bit_length())):
        nodes = -(-size // node_gpus)
        if nodes <= 2:
            yield EngineFlags(size, nnodes=nodes)
        if nodes > 1:
            yield EngineFlags(node_gpus, nodes, nnodes=nodes)
        for tensor in (2**n for n in range(min(size, node_gpus).bit_length()) if has_experts):
            if size > 1:
                yield EngineFlags(
                    tensor, 1, size // tensor, nnodes=nodes, enable_expert_parallel=True
                )


def as_typed(flags: EngineFlags, short: bool = False) -> str:
    names = ("-tp", "-pp", "-dp", "-ep", "-n") if short else map(flag_name, LAYOUT_FLAGS)
    values = (getattr(flags, name) for name in LAYOUT_FLAGS[:5])
    words = [
        name if value is True else f"{name} {value}"
        for name, value in zip(names, values, strict=False)
        if value is True or value > 1
    ]
    return " ".join(words) or ("-tp 1" if short else "--tensor-parallel-size 1")


@dataclass
class _Candidate:
    flags: EngineFlags
    fleet: Fleet
    limit_rps: float = 0.0
    capacity_rps: float | None = None
    """None if it is only known to be no better than the best."""

    def figures(self) -> dict[str, Any]:
        replicas = self.fleet.replicas
        return {
            "layout": as_typed(self.flags),
            "replicas": len(replicas),
            "gpus": self.fleet.gpus(replicas),
            "ranks": replicas[0].ranks,
            "rank_kv_tokens": replicas[0].kv_tokens,
            "limit_rps": self.limit_rps,
            "capacity_rps": self.capacity_rps,
        }


@dataclass(frozen=True)
class LayoutQuestion:
    deployment: Deployment
    gpu: str | None
    gpus: int
    mean_gap: bool
    seed: int

    def answer(self, read: Callable[..., LoadedTraces], as_json: bool) -> None:
        with output.progress() as show:
            candidates, left_out = self._candidates(show)
            fleet = candidates[0].fleet
            traces = read(served=Served(fleet.context_tokens, self.deployment.other_models))
            with SimulationPool(on_run=lambda run: show(f"{run.rate_rps:,.3g} requests/s")) as pool:
                gap_ms = self._compare(candidates, traces, pool)
        candidates.sort(key=lambda each: (-(each.capacity_rps or 0), -each.limit_rps))
        best = candidates[0]
        advice = "No layout meets the targets. Relax --gap-ms or --ttft-ms, or use faster GPUs."
        if best.capacity_rps:
            advice = f"Use {as_typed(best.flags)}, with --replicas {len(best.fleet.replicas)}."
        notes = [advice, f"Every layout is held to a gap of {gap_ms:,.0f} ms.", *left_out]
        missed = [text for each in candidates for text in output.not_modelled(each.fleet)]
        notes += dict.fromkeys([*missed, *best.fleet.notes, *traces.notes])
        notes += [f"Step times: {device.profile.source}." for device in best.fleet.devices.values()]
        if as_json:
            results = [candidate.figures() for candidate in candidates]
            about = output.about(best.fleet, self.mean_gap) | {"notes": notes}
            print(json.dumps({**about, **results[0], "results": results}))
        else:
            self._print_table(candidates, notes)

    def _candidates(self, show: output.Show) -> tuple[list[_Candidate], list[str]]:
        deployment = self.deployment
        if deployment.model is None:
            raise ValueError("--gpus needs --model, or a --config that names one.")
        if given := [name for name in LAYOUT_FLAGS if name in deployment.options]:
            raise ValueError(f"--gpus chooses the layout, so leave {flag_name(given[0])} out.")
        gpu = estimator.gpu_named(self.gpu or DEFAULT_GPU)
        has_experts = Checkpoint(deployment.estimated_model([])).has_experts
        found, faults = [], {}
        for flags in layouts(self.gpus, estimator.node_gpus(gpu), has_experts):
            show(f"the step times of {as_typed(flags, short=True)}")
            options = {**deployment.options, **{key: getattr(flags, key) for key in LAYOUT_FLAGS}}
            text = f"{self.gpus // flags.layout.devices}x{gpu}"
            try:
                fleet = build_fleet(replace(deployment, options=options), text, partial=False)
            except EstimatorError as error:
                faults[as_typed(flags, short=True)] = str(error)
            else:
                found.append(_Candidate(flags, fleet))
        if not found:
            raise ValueError(f"No layout of {self.gpus} GPUs works. {[*faults.values()][-1]}")
        small = [name for name, fault in faults.items() if "does not fit" in fault]
        reasons = {"The model does not fit in": small}
        reasons["The estimator has no timings for"] = [name for name in faults if name not in small]
        return found, [f"{why}: {', '.join(names)}." for why, names in reasons.items() if names]

    def _compare(
        self, candidates: list[_Candidate], traces: LoadedTraces, pool: SimulationPool
    ) -> float:
        """Fills in each one's figures, and returns the gap that they were all held to."""
        targets = self.deployment.config.targets
        curves = [candidate.fleet.replicas[0].step_time for candidate in candidates]
        targets = replace(targets, gap_ms=(gap_ms := min(map(targets.gap_for, curves))))
        scenarios = []
        for candidate in candidates:
            asked = traces.workload, candidate.fleet.replicas, targets, self.seed, self.mean_gap
            scenarios.append((candidate, scenario := Scenario(*asked, pool.run)))
            candidate.limit_rps = scenario.limit_rps
        record_rps = 0.0
        for candidate, scenario in sorted(scenarios, key=lambda pair: -pair[0].limit_rps):
            to_beat = Trial(Paceline(), record_rps * (1 + TOLERANCE), must_sustain=True)
            if to_beat.rate_rps > candidate.limit_rps:
                break
            if not record_rps or (run := scenario.summary(to_beat)).sustained:
                near_rps = run.rate_rps if record_rps else None
                candidate.capacity_rps = scenario.capacity_rps(Paceline(), near_rps, TOLERANCE)
                record_rps = max(record_rps, candidate.capacity_rps)
        return gap_ms

    def _print_table(self, candidates: list[_Candidate], notes: list[str]) -> None:
        headings = "replicas", "KV tokens\nof a rank", "limit\nreq/s", "capacity\nreq/s"
        table = output.table("layout", *headings)
        for each in candidates:
            replicas = each.fleet.replicas
            table.add_row(
                as_typed(each.flags, short=True),
                *(f"{len(replicas)}", f"{replicas[0].kv_tokens:,}", f"{each.limit_rps:,.2f}"),
                "no more" if each.capacity_rps is None else f"{each.capacity_rps:,.2f}",
            )
        fleet = candidates[0].fleet
        title = f"Simulated: {fleet.model} on {self.gpus} {next(iter(fleet.devices))}"
        output.print_page(title, table, notes)
