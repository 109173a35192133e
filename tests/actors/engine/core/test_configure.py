"""An engine's config keeps what its model and its flags ask for, or else refuses them."""

import json

import pytest
from vllm.engine import arg_utils

from actors.config.settings import StartupError
from actors.engine import arguments
from actors.engine.core import startup
from cluster.config import DEFAULT_MODEL
from tests.actors.engine.cuda.models import LINEAR, TEXT

pytestmark = pytest.mark.engine


def configure(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    flags = ["--skip-tokenizer-init", "--no-enable-prefix-caching"]
    return startup.configure(arguments.parse(str(folder), flags), 512)


def test_a_model_that_needs_a_scheduler_of_its_own_is_refused_by_name(tmp_path):
    attention = {"full_attention": "block_bidirectional", "linear_attention": "causal"}
    config = {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForSlotDecision"],
        "text_config": TEXT | LINEAR,
        "modeling_overrides": {"attention": attention, "readout": "slot_lm"},
    }
    with pytest.raises(StartupError, match="Qwen3_5ForSlotDecision needs vLLM's PrefixLMScheduler"):
        configure(tmp_path, config)


def test_a_step_holds_a_whole_prompt_of_a_model_that_turns_chunking_off(tmp_path):
    config = {"model_type": "hrm_text", "architectures": ["HrmTextForCausalLM"]}
    scheduler = configure(tmp_path, config | {"max_position_embeddings": 4096}).scheduler_config
    assert not scheduler.enable_chunked_prefill
    assert scheduler.max_num_batched_tokens > 4096


@pytest.mark.parametrize(
    ("flags", "revision"),
    [
        (["--speculative-config", '{"method": "mtp"}'], "main"),
        (["--spec-method", "mtp"], "main"),
        (["--spec-method", "mtp", "--spec-model", DEFAULT_MODEL], "main"),
        (["--speculative-config", '{"method": "mtp", "revision": "own"}'], "own"),
        (["--speculative-config", '{"model": "acme/drafter"}'], None),
    ],
)
def test_a_drafter_within_the_model_is_of_the_model_s_revision(monkeypatch, flags, revision):
    """vLLM builds a speculative config only beside a GPU, so this reads what it is given."""
    given, parsed = {}, arguments.parse(DEFAULT_MODEL, ["--revision", "main", *flags])
    monkeypatch.setattr(arg_utils, "SpeculativeConfig", lambda **values: given.update(values))
    startup.configure(parsed, 512)
    assert given and given.get("revision") == revision
