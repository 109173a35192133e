"""The `paceline` command. Imports are put off until needed, so that `--help` answers at once."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from cluster.planning.simulate import simulate

app = typer.Typer(
    help="Serve one model on many GPUs, with every stream at a steady pace.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _option(help_text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help_text, show_default=False, **options)


@contextlib.contextmanager
def _one_message(*expected: type[Exception]) -> Iterator[None]:
    try:
        yield
    except expected as error:
        Console(stderr=True, soft_wrap=True).print(f"Error: {error}", markup=False, highlight=False)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        pass


@app.command(context_settings={"ignore_unknown_options": True})
def serve(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL] [VLLM FLAGS]...",
            help="A Hugging Face model or a folder (default: a small one), then vLLM's own flags.",
            show_default=False,
        ),
    ] = None,
    config: Annotated[Path | None, _option("A YAML file of settings. Flags win over it.")] = None,
    model: Annotated[str | None, typer.Option(hidden=True)] = None,
    replicas: Annotated[int | None, _option("Default: one for each GPU, or one on CPU.")] = None,
    gateways: Annotated[int | None, _option("API server processes. Default: 1.")] = None,
    host: Annotated[str | None, _option("Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, _option("Default: 8000.")] = None,
    gap_ms: Annotated[
        float | None,
        _option("The longest wait between two tokens. Default: 50, or three quiet steps."),
    ] = None,
    ttft_ms: Annotated[
        float | None,
        _option("Time to a first token, on top of five unloaded prefills. Default: 500."),
    ] = None,
    chunk_size: Annotated[
        int | None, _option("The largest prefill chunk. Default: from the device's memory.")
    ] = None,
    api_key: Annotated[
        list[str] | None, _option("Require this key. Repeatable. Default: $PACELINE_API_KEY.")
    ] = None,
    ray_address: Annotated[
        str | None, _option("Join this Ray cluster. Default: start a private one.")
    ] = None,
    steady_decode: Annotated[
        bool | None, _option("The fast path for decode steps. Default: on.")
    ] = None,
    token_major_mrope: Annotated[
        bool | None, _option("Compact M-RoPE positions. Default: on for CPU, off for CUDA.")
    ] = None,
    verbose: Annotated[bool, _option("Show Ray's and vLLM's logs.", "--verbose")] = False,
) -> None:
    """Start a cluster, and serve the OpenAI and Anthropic APIs from it."""
    from actors.settings import StartupError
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
        "api_keys": [{"key": key} for key in api_key] if api_key else None,
        "steady_decode": steady_decode,
        "token_major_mrope": token_major_mrope,
    }
    with _one_message(ConfigError, StartupError):
        values = read_config(config) if config else {}
        values |= {name: value for name, value in given.items() if value is not None}
        settings = validate(values)
        update = {"vllm_args": settings.vllm_args + flags, "port": settings.port or 8000}
        settings = validate(dict(settings) | update)

        from cluster.launch.launcher import Launch

        Launch(settings, ray_address, verbose).run()


@app.command()
def status(
    url: Annotated[str, typer.Option(help="Any gateway.")] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None, _option("The cluster's key.", envvar=["PACELINE_API_KEY", "VLLM_API_KEY"])
    ] = None,
    watch: Annotated[bool, _option("Keep the view up to date.", "--watch")] = False,
    as_json: Annotated[bool, _option("Print what GET /cluster returns.", "--json")] = False,
    profile: Annotated[
        str | None, _option("Print this replica's profile, for simulate.", metavar="REPLICA")
    ] = None,
) -> None:
    """Show the queue, and each replica's load and grant."""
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


app.command()(simulate)


def main() -> None:
    app(prog_name="paceline")
