"""`paceline simulate`: the command's options. The work is in `cluster.planning.question`."""

import functools
import math
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be a number above 0.")
    return value


def simulate(
    traces: Annotated[
        list[Path],
        Argument(
            metavar="TRACE...",
            help="A usage log, a load generator's report, or a table of times and token counts. "
            "Several are stretched to one span and merged. Or sessions: a request log, a table of "
            "turns, or a folder of WEKA's files.",
        ),
    ],
    model: Annotated[
        str | None,
        Option(
            help="A model such as Qwen/Qwen3-32B, a folder with its config.json, or one of the "
            "models in --config. Its step times come from NVIDIA's aiconfigurator-core. "
            "Default: the config's, or else a built-in formula for an 8B model."
        ),
    ] = None,
    tensor_parallel_size: Annotated[
        int | None, Option(help="GPUs in each rank of --model. Default: 1.", min=1, max=64)
    ] = None,
    pipeline_parallel_size: Annotated[
        int | None, Option(help="As for vLLM: stages of that many GPUs each.", min=1, max=64)
    ] = None,
    data_parallel_size: Annotated[
        int | None,
        Option(
            help="Ranks in each replica, which share its experts. Of a dense model, that many "
            "times the replicas.",
            min=1,
            max=256,
        ),
    ] = None,
    enable_expert_parallel: Annotated[
        bool,
        Option("--enable-expert-parallel", help="As for vLLM: each GPU holds whole experts."),
    ] = False,
    gpus: Annotated[
        int | None,
        Option(
            help="Compare the ways to lay --model out on this many GPUs, of the kind in --fleet.",
            min=1,
            max=1024,
        ),
    ] = None,
    gpu_memory_utilization: Annotated[
        float | None,
        Option(help="As for vLLM: the share of each GPU's memory. Default: all but a margin."),
    ] = None,
    kv_cache_dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"] | None,
        Option(help="As for vLLM. Default: 16 bits, unless the checkpoint declares an FP8 cache."),
    ] = None,
    max_model_len: Annotated[
        str | None,
        Option(
            metavar="TOKENS",
            help="As for vLLM. Longer requests are left out. Default: the model's context.",
        ),
    ] = None,
    fleet: Annotated[
        str | None,
        Option(
            help="Replicas, such as 8xh100 or 4xh200,4xa100. A name is a GPU, a group of --config "
            "or the file of an exported profile. With no model, the GPUs are h100 and a100-40. "
            "Default: the config's groups, or else 8xh100."
        ),
    ] = None,
    policy: Annotated[
        list[str] | None,
        Option(
            help="paceline, lmetric, token-load, cache-aware, two-choices, sticky, best-peer or "
            "split (prefill and decode on different replicas). "
            "Repeat it to compare. Default: the first five; "
            "with --size or sessions, paceline."
        ),
    ] = None,
    rate: Annotated[
        float | None,
        Option(help="Requests a second. Default: the trace's own.", callback=_positive),
    ] = None,
    capacity: Annotated[
        bool,
        Option(
            "--capacity",
            help="Find the highest rate, or the most sessions, that each policy can keep up.",
        ),
    ] = False,
    sessions: Annotated[
        int | None,
        Option(
            help="Replay this many sessions at a time. Each turn waits for the answer before.",
            min=1,
            max=20_000,
        ),
    ] = None,
    host_cache: Annotated[
        str | None,
        Option(metavar="SIZE", help="Each replica's host cache, such as 200GiB, or off."),
    ] = None,
    max_pause_s: Annotated[
        float, Option(help="A session's longer pauses are cut to this.", callback=_positive)
    ] = 300,
    minutes: Annotated[
        float,
        Option(help="How long sessions are judged, after a warm-up.", callback=_positive, max=1440),
    ] = 20,
    size: Annotated[
        bool,
        Option(
            "--size",
            help="Find the fewest replicas that keep up the rate, for each name in --fleet.",
        ),
    ] = False,
    gap_ms: Annotated[
        float | None,
        Option(
            help="The target for the gap between tokens (ITL), as for serve.", callback=_positive
        ),
    ] = None,
    ttft_ms: Annotated[
        float | None,
        Option(help="The target time to first token (TTFT), as for serve.", callback=_positive),
    ] = None,
    config: Annotated[
        Path | None,
        Option(help="A file for serve: its model, flags, groups, targets and service classes."),
    ] = None,
    mean_gap: Annotated[
        bool,
        Option("--mean-gap", help="Hold a stream's mean gap (TPOT) to the target, not each gap."),
    ] = False,
    first: Annotated[
        int | None, Option(help="Use only this many rows of each trace.", min=2)
    ] = None,
    time_unit: Annotated[
        Literal["s", "ms", "us", "ns"] | None, Option(help="The unit of a numeric time column.")
    ] = None,
    hash_block: Annotated[
        int | None,
        Option(help="Tokens in each of a trace's hash_ids. Default: from its rows.", min=1),
    ] = None,
    seed: Annotated[int, Option(help="For step-time noise and random routing.", min=0)] = 0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[
        Path | None, Option(help="Draw good requests against rate to a .png, .svg or .pdf file.")
    ] = None,
) -> None:
    """Plan capacity: replay a trace on a simulated fleet, under Paceline and other routers."""
    # Imported here, so that `paceline --help` does not wait for numpy.
    from cluster.planning.deployment import read_deployment
    from cluster.planning.fleet import build_fleet
    from cluster.planning.layout_question import LayoutQuestion
    from cluster.planning.question import Question
    from cluster.planning.session_question import SessionQuestion
    from cluster.planning.traces import sessions as session_traces
    from cluster.planning.traces.collector import Served
    from cluster.planning.traces.loading import load_traces

    try:
        flags = {
            "tensor_parallel_size": tensor_parallel_size,
            "pipeline_parallel_size": pipeline_parallel_size,
            "data_parallel_size": data_parallel_size,
            "enable_expert_parallel": enable_expert_parallel,
            "gpu_memory_utilization": gpu_memory_utilization,
            "kv_cache_dtype": kv_cache_dtype,
            "max_model_len": max_model_len,
        }
        targets = {"gap_ms": gap_ms, "ttft_ms": ttft_ms}
        deployment = read_deployment(config, model, targets, flags, host_cache)
        at_a_rate = {"--rate": rate, "--size": size, "--plot": plot}
        read = functools.partial(
            load_traces, traces, first=first, time_unit=time_unit, hash_block=hash_block
        )
        if gpus:
            chosen = at_a_rate | {"--sessions": sessions, "--policy": policy}
            if clash := [name for name, value in chosen.items() if value]:
                raise ValueError(f"--gpus compares layouts by capacity, so leave {clash[0]} out.")
            LayoutQuestion(deployment, fleet, gpus, mean_gap, seed).answer(read, as_json)
            return
        if (
            sessions
            or any(map(session_traces.only_has_sessions, traces))
            or (capacity and not plot and all(map(session_traces.mostly_has_sessions, traces)))
        ):
            if bool(sessions) == capacity or any(at_a_rate.values()):
                raise ValueError(
                    "Sessions have no rate. Give either --sessions or --capacity, "
                    f"and none of {', '.join(at_a_rate)}."
                )
            replicas = build_fleet(deployment, fleet, partial=False, for_sessions=True)
            held = max(profile.kv_tokens for profile in replicas.replicas)
            served = Served(min(replicas.context_tokens or held, held), deployment.other_models)
            turns = session_traces.load_sessions(traces, served, 1000 * max_pause_s, first)
            asked = policy or (), sessions, deployment.config.targets, mean_gap, seed
            SessionQuestion(*asked, 60_000 * minutes).answer(replicas, turns, as_json)
            return
        question = Question(
            policies=policy or (),
            rate_rps=rate,
            capacity=capacity,
            size=size,
            targets=deployment.config.targets,
            mean_gap=mean_gap,
            seed=seed,
            plot_path=plot,
        )
        replicas = build_fleet(deployment, fleet, partial=size)
        served = Served(replicas.context_tokens, deployment.other_models)
        question.answer(replicas, read(served=served), as_json)
    except (ValueError, OSError, BrokenExecutor) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
