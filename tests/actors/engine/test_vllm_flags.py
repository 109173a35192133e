"""Compares Paceline's reading of vLLM's flags with vLLM's real parser."""

import pytest
from vllm.config import ParallelConfig
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from actors.config import vllm_flags
from actors.config.layout import Layout
from actors.config.settings import EngineSettings, StartupError
from actors.engine import arguments
from actors.engine.core.startup import start_engine
from cluster.config import DEFAULT_MODEL
from scheduler.targets import Targets
from tests.flag_cases import GPU_COUNTS, SPREADS

KNOWN = [
    *(flag for flag in vars(vllm_flags).values() if isinstance(flag, vllm_flags.VllmFlag)),
    *vllm_flags.RANK_SIZES,
]


@pytest.fixture(scope="module")
def parser():
    return make_arg_parser(FlexibleArgumentParser(allow_abbrev=True))


@pytest.mark.parametrize("flag", KNOWN, ids=lambda flag: flag.name)
def test_a_flag_has_exactly_the_spellings_that_vllm_accepts(parser, flag):
    actions = parser._option_string_actions
    action = actions[flag.name]
    # A switch shares its action with its opposites, such as --disable-lora and --no-enable-lora.
    names = set(action.option_strings) - getattr(action, "negative_option_strings", set())
    starts = {name[:end] for name in names for end in range(2, len(name) + 1)}
    accepted = {
        start
        for start in starts
        if actions.get(start) is action
        or {other for name, other in actions.items() if name.startswith(start)} == {action}
    }
    assert set(flag.spellings) == accepted
    assert flag.attribute == action.dest


def test_every_flag_of_vllm_is_told_from_a_value(parser):
    assert all(map(vllm_flags.is_flag, parser._option_string_actions))


@pytest.mark.parametrize(("flags", "gpus"), GPU_COUNTS)
def test_ray_reserves_as_many_gpus_as_vllm_uses(parser, flags, gpus):
    parsed = parser.parse_args(flags)
    sizes = {name: size for name, size in vars(parsed).items() if name.endswith("_parallel_size")}
    config = ParallelConfig(**sizes, distributed_executor_backend="mp")
    assert config.world_size == gpus
    assert Layout.of(flags) == arguments.layout_of(parsed) == Layout(gpus)


@pytest.mark.parametrize("flags", [flags for flags, *_ in SPREADS])
def test_ray_spreads_a_replica_as_vllm_reads_its_flags(parser, flags):
    assert Layout.of(flags) == arguments.layout_of(parser.parse_args(flags))


def test_every_way_to_turn_expert_parallelism_off_is_known(parser):
    actions = parser._option_string_actions
    for flag in vllm_flags.NO_EXPERT_PARALLEL:
        assert not parser.parse_args(["-ep", flag.shortest]).enable_expert_parallel
        assert sum(name.startswith(flag.shortest[:-1]) for name in actions) > 1
    names = {flag.name for flag in vllm_flags.NO_EXPERT_PARALLEL}
    assert names == actions[vllm_flags.EXPERT_PARALLEL.name].negative_option_strings


def test_a_worker_refuses_flags_that_call_for_other_gpus_than_it_has(tmp_path):
    (file := tmp_path / "vllm.yaml").write_text("tensor-parallel-size: 2")
    flags = ["--config", str(file)]
    gpus = Layout.of(flags).devices
    with pytest.raises(StartupError, match=r"call for 2 GPUs .* Ray reserved 1"):
        start_engine(EngineSettings(DEFAULT_MODEL, flags, Targets(), gpus, 1, None, True, None))


@pytest.mark.parametrize(
    "flags",
    [["--api-keys", "s3cret", "s3cret2"], ["--apikey=s3cret"], ["--api=s3cret"]],
)
def test_a_misspelt_api_key_flag_is_named_without_its_keys(flags):
    with pytest.raises(StartupError, match=flags[0].partition("=")[0]) as caught:
        arguments.parse(DEFAULT_MODEL, flags)
    assert "s3cret" not in str(caught.value)
