"""Reads vLLM's own flags, and refuses by name those that Paceline cannot honour."""

import dataclasses
import itertools
import math
import pkgutil
import re
import secrets
import ssl
from argparse import Namespace
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NoReturn

from uvicorn.config import create_ssl_context
from vllm.entrypoints.common.cli_args import (
    BaseFrontendArgs,
    FrontendArgs,
    init_parser_plugin,
    make_arg_parser,
    validate_api_server_args,
    validate_parsed_serve_args,
)
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from actors.config.layout import Layout
from actors.config.settings import StartupError
from actors.config.vllm_flags import RANK_SIZES, is_flag
from actors.config.yaml_files import YamlError, as_flags, parse_yaml
from actors.engine.refusals import cpu_faults, reason_to_refuse, variable_faults

TLS_FLAGS = "ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"
SERVER_FLAGS = {field.name for field in dataclasses.fields(FrontendArgs)}
# Those of them that are the same for all of a gateway's models.
LISTENER_FLAGS = SERVER_FLAGS - {field.name for field in dataclasses.fields(BaseFrontendArgs)}


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments:"):
            # Only the flags are quoted: the value of a misspelt --api-key is still a key.
            flags = " ".join(filter(is_flag, message.split()))
            message = f"unrecognized arguments: {flags or 'a word that follows no flag'}"
        if message.startswith(("unrecognized arguments:", "ambiguous option:")):
            message = re.sub(r"=\S*", "", message)
        raise StartupError(f"Bad vLLM flag: {message}")

    def load_config_file(self, file_path: str) -> list[str]:
        """vLLM calls this for --config. Its own reader misreads names, and hides repeated keys."""
        try:
            if not isinstance(values := parse_yaml(Path(file_path).read_bytes()), dict):
                raise YamlError("it must hold settings, as `key: value` lines")
            return self.without_idle_negations(as_flags(values))
        except (OSError, YamlError) as error:
            raise StartupError(f"{file_path} cannot be used: {error}.") from None

    def without_idle_negations(self, words: Sequence[str]) -> list[str]:
        """A file's `false` becomes --no-FLAG. As in vLLM, it means nothing if that is no flag."""
        known = self._option_string_actions
        return [w for w in words if w in known or w.replace("--no-", "--", 1) not in known]


def parse(model: str, flags: Sequence[str]) -> Namespace:
    parser = _parser()
    arguments = _parse_words(parser, flags)
    if faults := [*_refused(parser, arguments), *variable_faults()]:
        raise StartupError(" ".join(faults))
    arguments.model = model
    _validate(arguments)
    return arguments


def all_faults(
    flags: Sequence[str],
    models: Sequence[tuple[Sequence[str], Sequence[Sequence[str]]]],
    on_cpu: bool = False,
) -> list[str]:
    """What would stop a gateway or a worker on this machine. argparse names only the first.

    `models` has each model's own flags, and those of each of its groups.
    """
    parser, faults = _parser(), variable_faults()
    shared = _usable_words(parser, flags, faults)
    top = _parse_words(parser, shared)
    faults += tls_faults(top)
    for own, groups in models:
        words = [*shared, *_usable_words(parser, own, faults)]
        model = _parse_words(parser, words)
        faults += [*plugin_faults(model), *_misplaced(top, model, "model", LISTENER_FLAGS)]
        for group in [[], *groups]:
            arguments = _parse_words(parser, [*words, *_usable_words(parser, group, faults)])
            faults += _misplaced(model, arguments, "group", SERVER_FLAGS)
            faults += cpu_faults(arguments) if on_cpu else []
            try:
                _validate(arguments)
            except StartupError as error:
                faults.append(str(error))
    return list(dict.fromkeys(faults))


def tls_faults(arguments: Namespace) -> list[str]:
    key, certificate, authorities, client_check, ciphers = (
        getattr(arguments, f) for f in TLS_FLAGS
    )
    if not certificate:
        asked = key or authorities or client_check or ciphers or arguments.enable_ssl_refresh
        return ["The other --ssl flags need --ssl-certfile."] if asked else []
    files = {"certfile": certificate, "keyfile": key, "ca-certs": authorities}
    if missing := [name for name, path in files.items() if path and not Path(path).is_file()]:
        return [f"--ssl-{name}: there is no file at {files[name]}." for name in missing]
    try:
        create_ssl_context(
            certificate, key, "", ssl.PROTOCOL_TLS_SERVER, client_check, authorities, ciphers
        )
    except (OSError, ValueError) as error:
        return [f"The --ssl flags cannot be used: {error}"]
    return []


def plugin_faults(arguments: Namespace) -> list[str]:
    """Loads the parsers and the middleware that the flags name."""
    faults = []
    for name in arguments.middleware:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            faults.append(f"--middleware {name} cannot be loaded: {error}")
    try:
        init_parser_plugin(arguments)
        reasoning = {"reasoning_parser": arguments.reasoning_parser}
        chosen = Namespace(
            **vars(arguments) | {"structured_outputs_config": Namespace(**reasoning)}
        )
        if arguments.tool_call_parser or not arguments.enable_auto_tool_choice:
            validate_api_server_args(chosen)
    except KeyError as error:
        faults.append(f"Bad vLLM flag: {error.args[0]}")
    return faults


def _parser() -> _Parser:
    if not current_platform.device_type:
        # A gateway's node may have no platform at all, and the parser's defaults need one.
        current_platform.device_type = "cpu"
    parser: _Parser = make_arg_parser(_Parser(allow_abbrev=True))
    # vLLM's default seed is 0, with which all replicas would sample the same "random" answers. The
    # ranks of one replica still agree, because they get this seed through the engine's config.
    parser.set_defaults(seed=secrets.randbits(32))
    # Agents' clients show and budget by the cached tokens in `usage`.
    parser.set_defaults(enable_prompt_tokens_details=True)
    return parser


def _parse_words(parser: _Parser, flags: Sequence[str]) -> Namespace:
    arguments: Namespace = parser.parse_args(parser.without_idle_negations(flags))
    if arguments.model_tag is not None:
        raise StartupError(f"{arguments.model_tag!r} follows no flag.")
    return arguments


def _refused(parser: _Parser, arguments: Namespace) -> list[str]:
    defaults = vars(parser.parse_args([]))
    return [
        f"--{name.replace('_', '-')} cannot be used: {reason}."
        for name, value in vars(arguments).items()
        if value != defaults[name] and (reason := reason_to_refuse(name, value, defaults[name]))
    ]


def _validate(arguments: Namespace) -> None:
    try:
        validate_parsed_serve_args(arguments)
    except (TypeError, ValueError) as error:
        raise StartupError(f"Bad vLLM flag: {error}") from error


def _usable_words(parser: _Parser, flags: Sequence[str], faults: list[str]) -> list[str]:
    """Tries each flag alone, with its values. Those that fail go into `faults` instead."""
    starts = [index for index, word in enumerate(flags) if is_flag(word) or not index]
    usable: list[str] = []
    for start, end in itertools.pairwise([*starts, len(flags)]):
        try:
            found = _refused(parser, _parse_words(parser, flags[start:end]))
        except StartupError as error:
            found = [str(error)]
        faults += found
        usable += [] if found else flags[start:end]
    return usable


def _misplaced(outer: Namespace, inner: Namespace, level: str, names: Collection[str]) -> list[str]:
    return [
        f"--{name.replace('_', '-')} is for the gateways, so it cannot be a {level}'s own flag."
        for name in sorted(names)
        if getattr(outer, name) != getattr(inner, name)
    ]


def layout_of(arguments: Namespace) -> Layout:
    return Layout.from_sizes(
        math.prod(getattr(arguments, flag.attribute) for flag in RANK_SIZES),
        *(arguments.data_parallel_size, arguments.enable_expert_parallel),
        *(arguments.nnodes, arguments.data_parallel_size_local),
    )


def check_layout(arguments: Namespace, reserved: Layout) -> None:
    """Ray reserved devices by `vllm_flags.py`, which cannot see into a vLLM --config file."""
    if (needed := layout_of(arguments)) != reserved:
        raise StartupError(
            f"vLLM's flags call for {needed.devices * needed.copies} GPUs on {needed.nodes} "
            f"node(s), but Ray reserved {reserved.devices * reserved.copies} on {reserved.nodes}. "
            "Give the parallel sizes directly in vllm_args, as in --tensor-parallel-size 2."
        )
