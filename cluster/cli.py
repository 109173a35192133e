"""The `paceline` command. Imports are put off until needed, so that `--help` answers at once."""

import contextlib
import json
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand, TyperOption

from cluster.planning.simulate import simulate

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(help_text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help_text, show_default=False, **options)


def _number(help_text: str) -> Any:
    """It stays text until the configuration's schema reads it, which names all faults at once."""
    return _option(help_text, metavar="NUMBER")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"paceline {version('paceline')} (vLLM {version('vllm')}, Ray {version('ray')})")
        raise typer.Exit


@app.callback()
def _common_options(
    _version: Annotated[
        bool,
        _option("Print the version.", "--version", "-v", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Serve models on many GPUs, with every stream at a steady pace."""


@contextlib.contextmanager
def _one_message(*expected: type[Exception], interrupted: int = 0) -> Iterator[None]:
    try:
        yield
    except expected as error:
        Console(stderr=True, soft_wrap=True).print(f"Error: {error}", markup=False, highlight=False)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        raise typer.Exit(interrupted) from None


class _ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if set(args) & set(ctx.help_option_names):
            return super().parse_args(ctx, ["--help"])
        from cluster.command_line import sort_words
        from cluster.config import ConfigError

        options = [option for option in self.params if isinstance(option, TyperOption)]
        own_flags = {name: not o.is_flag for o in options for name in (*o.opts, *o.secondary_opts)}
        with _one_message(ConfigError):
            words = sort_words(args, own_flags)
        if words.note:
            typer.echo(words.note, err=True)
        return super().parse_args(ctx, words.for_typer())


@app.command(cls=_ServeCommand)
def serve(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL] [VLLM FLAGS]...",
            help="A Hugging Face model or a folder (default: a small one), then vLLM's own flags.",
            show_default=False,
        ),
    ] = None,
    config: Annotated[Path | None, _option("A YAML file of settings. Flags override it.")] = None,
    model: Annotated[str | None, typer.Option(hidden=True)] = None,
    replicas: Annotated[
        str | None,
        _number("How many replicas. Default: as many as fit on the GPUs, or one on CPU."),
    ] = None,
    gateways: Annotated[
        str | None,
        _number("How many HTTP server processes. Default: set by the GPU replicas and the cores."),
    ] = None,
    host: Annotated[str | None, _option("The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[str | None, _number("The port to listen on. Default: 8000.")] = None,
    gap_ms: Annotated[
        str | None,
        _number(
            "Target inter-token latency (ITL): the longest wait between a stream's tokens. "
            "Default: 50, or three decode steps of a lone stream if that is longer."
        ),
    ] = None,
    ttft_ms: Annotated[
        str | None,
        _number(
            "Target time to first token (TTFT). A long prompt gets extra time: five times what "
            "its prefill would take on an idle replica. Default: 500."
        ),
    ] = None,
    chunk_size: Annotated[
        str | None,
        _number("The most prompt tokens prefilled in one step. Default: set by device memory."),
    ] = None,
    host_cache: Annotated[
        str | None,
        _option(
            "Host memory for each replica's idle contexts, such as 200GiB, or off. Default: auto, "
            "which on GPUs is up to half of the replica's share of its node's.",
            metavar="SIZE",
        ),
    ] = None,
    speech: Annotated[
        bool,
        _option("Add a speaker, on a device of its own, so that Qwen3-Omni can talk.", "--speech"),
    ] = False,
    api_key: Annotated[
        list[str] | None,
        _option(
            "Clients must send one of these keys. Default: $PACELINE_API_KEY.", metavar="KEY..."
        ),
    ] = None,
    request_log: Annotated[
        Path | None, _option("Add a JSON line for every request to this file. It holds no text.")
    ] = None,
    ray_address: Annotated[
        str | None, _option("Run on the Ray cluster at this address. Default: start a private Ray.")
    ] = None,
    name: Annotated[
        str, typer.Option(help="The Ray Serve application's name, unique in its Ray cluster.")
    ] = "paceline",
    steady_decode: Annotated[
        bool | None, _option("Schedule steps that only decode on a fast path. Default: on.")
    ] = None,
    token_major_mrope: Annotated[
        bool | None,
        _option(
            "Store multimodal (M-RoPE) positions compactly. Default: on for CPU, off for CUDA."
        ),
    ] = None,
    check: Annotated[
        bool, _option("Name every fault of the flags and the config, and start nothing.", "--check")
    ] = False,
    verbose: Annotated[
        bool,
        _option("Print Ray's and vLLM's logs, instead of writing them to a file.", "--verbose"),
    ] = False,
) -> None:
    """Start a cluster, and serve the OpenAI and Anthropic APIs from it."""
    from actors.config.settings import StartupError
    from cluster.config import ConfigError, validate
    from cluster.config_file import read_config

    flags = list(words or ())
    if flags and not flags[0].startswith("-"):
        model = flags.pop(0)
    given = {
        "model": model,
        "replicas": replicas,
        "gateways": gateways,
        "host": host,
        "port": port,
        "gap_ms": gap_ms,
        "ttft_ms": ttft_ms,
        "chunk_size": chunk_size,
        "host_cache": host_cache,
        "request_log": request_log and str(request_log),
        "steady_decode": steady_decode,
        "token_major_mrope": token_major_mrope,
    }
    faults = []
    # Serve puts the name in the names of actors and of log files.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
        faults.append(
            "--name takes up to 63 letters, digits, dots, dashes and underscores, "
            "and begins with a letter or a digit."
        )
    try:
        values = read_config(config) if config else {}
    except ConfigError as error:
        values, faults = {}, faults + error.faults
    values |= {key: value for key, value in given.items() if value is not None}
    if speech and not isinstance(values.get("speech"), dict):
        values["speech"] = True
    if isinstance(listed := values.get("vllm_args", []), list):
        values["vllm_args"] = listed + flags
    with _one_message(ConfigError, StartupError):
        if check:
            keys = {"api_keys": [{"key": key} for key in api_key]} if api_key else {}
            _check(values | keys, faults)
            return
        if faults:
            raise ConfigError(*faults)
        settings = validate(values)
        update: dict[str, Any] = {"port": settings.port or 8000}
        if settings.request_log is not None:
            # A gateway has another working directory than this process.
            update["request_log"] = str(Path(settings.request_log).expanduser().absolute())
        if api_key:
            update["api_keys"] = [{"key": key} for key in api_key]
        settings = validate(dict(settings) | update)

        from cluster.launch.launcher import Launch

        Launch(settings, name, ray_address, verbose, config).run()


def _check(values: dict[str, Any], faults: list[str]) -> None:
    from cluster.launch.check import faults_of

    if faults := [*faults, *faults_of(values)]:
        typer.echo("\n".join(f"Error: {fault}" for fault in faults), err=True)
        raise typer.Exit(1)
    typer.echo("No faults found.")


LOCAL_URL = "http://127.0.0.1:8000"
Url = Annotated[str, typer.Option(help="The address of any gateway.")]
ClientKey = Annotated[
    str | None,
    _option("One of the cluster's API keys.", envvar=["PACELINE_API_KEY", "VLLM_API_KEY"]),
]


# Typer's own complaint about an extra word would quote it, and it may be a second API key.
@app.command(context_settings={"allow_extra_args": True})
def status(
    context: typer.Context,
    url: Url = LOCAL_URL,
    api_key: ClientKey = None,
    watch: Annotated[
        bool, _option("Keep the view up to date, and add each class's traffic.", "--watch")
    ] = False,
    as_json: Annotated[bool, _option("Print what GET /cluster returns.", "--json")] = False,
    profile: Annotated[
        str | None,
        _option(
            "Print this replica's measured speed, as a profile for `paceline simulate`.",
            metavar="REPLICA",
        ),
    ] = None,
) -> None:
    """Show the queue, and each replica's state, load and prefill budget."""
    if context.args:
        context.fail("status takes only options, and one key after --api-key.")
    from cluster import status as view

    console = Console(highlight=False)
    with _one_message(view.UnreachableError):
        cluster = view.fetch(url, api_key)
        if profile is not None:
            from cluster.planning.profiles import export_profile

            replicas = {replica["id"]: replica for replica in cluster["replicas"]}
            if profile not in replicas:
                raise typer.BadParameter(f"the replicas are {', '.join(replicas) or 'none'}.")
            print(json.dumps(export_profile(replicas[profile]), indent=2))
        elif as_json:
            print(json.dumps(cluster, indent=2))
        elif watch:
            view.watch(console, url, api_key)
        else:
            console.print(view.render(cluster))


@app.command(context_settings={"allow_extra_args": True})
def batch(
    context: typer.Context,
    source: Annotated[
        Path, typer.Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")
    ],
    output: Annotated[
        Path,
        _option(
            "Where the answers go. Lines that it already answers are skipped.", "--output", "-o"
        ),
    ],
    url: Url = LOCAL_URL,
    api_key: ClientKey = None,
    concurrency: Annotated[
        int | None,
        _option("The most requests open at once. Default: 256 a replica, up to 4096.", min=1),
    ] = None,
) -> None:
    """Run a file of requests as best-effort work. If it is stopped, run it again to carry on.

    The exit status is 0 only if the output has an answer or an error for every line.
    """
    if context.args:
        context.fail("batch takes one file, and one key after --api-key.")
    from cluster.batch.lines import BatchError
    from cluster.batch.run import run_batch
    from cluster.status import UnreachableError

    with _one_message(BatchError, UnreachableError, interrupted=130):
        run_batch(source, output, url, api_key, concurrency)


app.command()(simulate)


def main() -> None:
    app(prog_name="paceline")
