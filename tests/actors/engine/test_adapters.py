"""An adapter serves what peft computes, or is refused by name. The model is a tiny seeded Llama."""

import asyncio
import json
import shutil
from copy import deepcopy
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.v1.request import Request

from actors.common import metrics
from actors.config.settings import EngineSettings, StartupError
from actors.engine import adapter_files, fingerprint
from actors.engine.adapter_check import AdapterCheck
from actors.engine.core import adapter_ranks
from actors.engine.core.startup import start_engine
from actors.engine.core.stats import EngineStats
from actors.engine.preflight import model_faults
from actors.gateway.adapters import AdapterList
from benchmarks.harness.servers import wait_for
from cluster.config import DEFAULT_MODEL
from cluster.launch.check import faults_of
from scheduler.targets import Targets
from tests import qwen

pytestmark = pytest.mark.engine

PROMPT = list(range(100, 140))
SIZES = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}
WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.1.self_attn.q_proj"


def llama(**sizes):
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | sizes)).eval()


def adapted(model=None, **options):
    usual = {"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"]}
    model = peft.get_peft_model(model or llama(), peft.LoraConfig(**usual | options))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = 0.1 * torch.randn(weight.shape)
    return model.eval()


def made(sizes=None, **options):
    return lambda folder: adapted(llama(**sizes or {}), **options).save_pretrained(folder)


def with_weights(change):
    def make(folder):
        made()(folder)
        save_file(change(deepcopy(load_file(folder / WEIGHTS))), folder / WEIGHTS)

    return make


def with_config(**changes):
    def make(folder):
        made()(folder)
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return make


def renamed(old, new):
    return with_weights(lambda tensors: {k.replace(old, new): v for k, v in tensors.items()})


def cut_short(folder):
    made()(folder)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-10])


def without_weights(folder):
    made()(folder)
    (folder / WEIGHTS).unlink()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    llama().save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def check(base):
    return AdapterCheck(base, ["--enable-lora"], [])


BAD = {
    "no adapter_config.json": lambda folder: None,
    "no adapter_model.safetensors": without_weights,
    "cut short": cut_short,
    "no LoRA weights": with_weights(lambda tensors: {}),
    "decoder.0.*no such module": renamed("layers", "decoder"),
    "layers.1.attn.*no such module": renamed("1.self_attn", "1.attn"),
    "text.layers.*no such module": renamed("model.layers", "text.layers"),
    "layers.3.*no such module": made({"num_hidden_layers": 4}),
    "fewer layers": made({"num_hidden_layers": 2}),
    "the model's has 256 inputs.*another model": made({"intermediate_size": 128}),
    "the model's has 128 inputs and 64 outputs": made({"num_key_value_heads": 4}),
    "rank is 32. Raise --max-lora-rank": made(r=32),
    "rank is 17": made(rank_pattern={"v_proj": 17}),
    "a rank of 8, but its matrices": with_config(r=8),
    "modules_to_save": made(modules_to_save=["norm"]),
    "DoRA": made(use_dora=True),
    "bias": with_config(bias="all"),
    "pissa": with_config(init_lora_weights="pissa"),
    "kasa_config": with_config(kasa_config={"beta": 1}),
    "peft_type is ADALORA": with_config(peft_type="ADALORA"),
    "lora_alpha is not a finite": with_config(lora_alpha=float("nan")),
    "not finite": with_weights(lambda t: t | {f"{Q}.lora_A.weight": t[f"{Q}.lora_A.weight"] / 0}),
    "only one of": with_weights(lambda t: {k: t[k] for k in t if k != f"{Q}.lora_B.weight"}),
    "classifier's head": with_weights(lambda t: t | {"score.weight": torch.ones(2, 128)}),
    "--enable-lora-embedding-modules": made(target_modules=["q_proj", "lm_head"]),
    "embeddings for 1008 tokens": made({"vocab_size": 1008}, target_modules=["embed_tokens"]),
    "made for HuggingFaceTB.*layers is 30": with_config(base_model_name_or_path=DEFAULT_MODEL),
}
GOOD = {
    "plain": {},
    "all_linear": {"target_modules": "all-linear"},
    "patterns": {"rank_pattern": {"v_proj": 16}, "alpha_pattern": {"down_proj": 3}},
    "rslora": {"use_rslora": True},
    "first_layer": {"layers_to_transform": [0]},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_adapter_is_refused_from_its_files(check, tmp_path, cause):
    BAD[cause](tmp_path)
    with pytest.raises(ValueError, match=f"^The adapter mine cannot be loaded: .*{cause}"):
        raise ValueError(check.examine("mine", str(tmp_path)))


def test_a_base_model_s_name_alone_refuses_nothing(check, base, tmp_path):
    for name in "someone/its-mirror", "/trained/on/this/copy", base, None:
        with_config(base_model_name_or_path=name)(tmp_path)
        assert check.examine("mine", str(tmp_path)).lora_name == "mine"


def test_a_vision_model_s_adapter_is_judged_under_its_old_names_and_its_new(tmp_path):
    checkpoint = qwen.build("qwen3-vl", tmp_path)
    model = hf.AutoModelForImageTextToText.from_pretrained(checkpoint)
    adapted(model, target_modules="all-linear").save_pretrained(folder := tmp_path / "adapter")
    plain, towers = (
        AdapterCheck(str(checkpoint), ["--enable-lora", *more], [])
        for more in ([], ["--enable-tower-connector-lora"])
    )
    assert "needs --enable-tower-connector-lora" in plain.examine("a", str(folder))
    assert towers.examine("a", str(folder)).lora_name == "a"
    new = deepcopy(load_file(folder / WEIGHTS))
    old = {k.replace("language_model.", "").replace("model.visual", "visual"): new[k] for k in new}
    save_file(old, folder / WEIGHTS)
    assert towers.examine("a", str(folder)).lora_name == "a"
    save_file(
        {k: v[:, :-1].contiguous() if "_A" in k else v for k, v in old.items()}, folder / WEIGHTS
    )
    assert "made for another model" in towers.examine("a", str(folder))


def test_an_adapter_must_suit_every_group(base, tmp_path):
    made(r=32)(tmp_path)
    high = ["--max-lora-rank", "32"]
    for groups, faults in ([high], 0), ([high, []], 1):
        found = model_faults(base, ["--enable-lora"], groups, {"a": str(tmp_path)}, is_at_hand=True)
        assert len(found) == faults, found


def test_lora_modules_as_json_keeps_its_fields(base, tmp_path):
    made()(tmp_path)
    fields = {"name": "a", "path": str(tmp_path), "base_model_name": "b", "is_3d_lora_weight": True}
    flags = ["--served-model-name", "chat", "b", "--lora-modules", json.dumps(fields)]
    check = AdapterCheck(base, ["--enable-lora", *flags], [])
    adapter = check.examine("a", check.flagged["a"])
    assert (adapter.base_model_name, adapter.is_3d_lora_weight) == ("b", True)
    with pytest.raises(StartupError, match="needs --enable-lora"):
        AdapterCheck(base, flags, [])
    with pytest.raises(StartupError, match="two adapters the name a"):
        AdapterCheck(base, ["--enable-lora", *flags, "a=/other"], [])


def test_one_changed_byte_is_a_new_version_and_a_copy_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "SETTLING_S", 0)
    (folder := tmp_path / "a").mkdir()
    (folder / "adapter_config.json").write_text("{}")
    (folder / WEIGHTS).write_bytes(weights := bytearray(4 << 20))
    copy = shutil.copytree(folder, tmp_path / "copy")
    before = adapter_files.identify("a", str(folder))
    assert adapter_files.identify("a", str(copy)).lora_int_id == before.lora_int_id
    weights[1_000_001] = 1
    (copy / WEIGHTS).write_bytes(weights)
    shutil.copy2(copy / WEIGHTS, folder)
    assert adapter_files.identify("a", str(folder)).lora_int_id != before.lora_int_id
    with pytest.raises(ValueError, match="just changed"):
        adapter_files.private_copy(before)


def test_broken_counts_what_gateways_and_replicas_refuse_until_it_is_mended(check, tmp_path):
    def counts():
        asyncio.run(adapters.refresh())
        return {sample.labels["state"]: sample.value for sample in adapters.gauge().samples}

    adapters = AdapterList(check)
    adapters.configure({name: str(tmp_path / name) for name in "abc"})
    made()(tmp_path / "a")
    made(r=32)(tmp_path / "b")
    assert counts() == {"ready": 1, "broken": 2}
    adapters.note_error(adapter_files.refusal("a", "a replica says so."))
    assert counts() == {"ready": 0, "broken": 3}
    for name in "abc":
        made(r=8)(tmp_path / name)
    assert counts() == {"ready": 3, "broken": 0}


def test_check_names_each_bad_adapter_and_a_model_that_is_not_served(base, tmp_path):
    made()(tmp_path / "good")
    made(r=32)(tmp_path / "high")
    flags = ["--enable-lora", "--lora-modules", f"high={tmp_path}/high"]
    adapters = {name: str(tmp_path / name) for name in ("good", "missing")}
    chat = {"model": base, "vllm_args": flags, "adapters": adapters}
    tokens = {"model": base, "vllm_args": ["--runner=pooling", "--pooler-config.task=token_embed"]}
    high, missing, unserved = faults_of({"version": 1, "models": {"chat": chat, "tokens": tokens}})
    assert "high cannot be loaded: its rank" in high and "missing cannot be loaded" in missing
    assert f"{base} cannot be served: it gives a result for each token" in unserved


@pytest.fixture(scope="module")
def engine(base, warm):
    """Two ranks, and more adapters loaded than can run."""
    flags = ["--dtype=float32", "--kv-cache-memory-bytes=8M", "--tensor-parallel-size=2"]
    flags += ["--enable-lora", "--max-cpu-loras=2"]
    with pytest.MonkeyPatch.context() as patch:
        # A fork would inherit the threads and the process groups of earlier tests.
        for name, value in (warm.variables | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}).items():
            patch.setenv(name, value)
        started = start_engine(EngineSettings(base, flags, Targets(), 0, 1, None, True, None))
    yield started
    started.core.shutdown()


def submit(engine, name, adapter):
    sampling = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
    hasher = engine.core.request_block_hasher
    request = Request(name, PROMPT, sampling, None, lora_request=adapter, block_hasher=hasher)
    engine.core.add_request(request)


def run(engine, adapter):
    submit(engine, "request", adapter)
    return finish(engine)


def finish(engine):
    core, result = engine.core, SimpleNamespace(tokens=[], logprobs=[], error=None)
    while engine.scheduler.has_requests() or core.batch_queue:
        by_client, executed = core.step_fn()
        core.post_step(executed)
        for output in (o for outputs in (by_client or {}).values() for o in outputs.outputs):
            result.tokens += output.new_token_ids
            result.logprobs += [row[0] for row in output.new_logprobs.logprobs]
        if failed := engine.scheduler.adapters.failed:
            request_id, result.error = failed.popitem()
            core.abort_requests([request_id])
    return result


@torch.no_grad()
def assert_as_peft(result, model):
    assert result.error is None
    logits = model(torch.tensor([PROMPT + result.tokens])).logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(-1)[range(4), result.tokens]
    assert (expected - torch.tensor(result.logprobs)).abs().max() < 1e-3


@pytest.mark.parametrize("name", GOOD)
def test_a_good_adapter_passes_and_gives_peft_s_logprobs(check, engine, tmp_path, name):
    (model := adapted(**GOOD[name])).save_pretrained(tmp_path)
    assert_as_peft(run(engine, check.examine(name, str(tmp_path))), model)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (cut_short, "deserializing"),
        (made(r=32), "max_lora_rank"),
        (renamed("model.layers", "text.layers"), "would ignore 9 of its modules"),
        (made({"num_hidden_layers": 4}), "would ignore 3 of its modules"),
        (made(target_modules=["q_proj", "lm_head"]), "such as lm_head"),
        (made({"intermediate_size": 128}), "shape of"),
        (made({"hidden_size": 256}), "size"),
    ],
)
def test_an_engine_refuses_a_bad_adapter_and_its_ranks_carry_on(engine, tmp_path, make, cause):
    make(tmp_path)
    adapter = adapter_files.identify("bad", str(tmp_path))
    error = run(engine, adapter).error
    assert error.startswith("The adapter bad cannot be loaded") and cause in error
    assert adapter.lora_int_id not in engine.core.list_loras()
    assert_as_peft(run(engine, None), llama())


def test_a_stream_goes_on_while_another_request_s_adapter_is_read(engine, tmp_path):
    """Each rank's one reader is kept busy, so the read lasts for as long as the test likes."""

    def hold_the_reader(_worker, gate=tmp_path / "gate"):
        adapter_ranks._READER.submit(wait_for, gate.exists)

    engine.core.collective_rpc(hold_the_reader)
    adapted().save_pretrained(tmp_path / "slow")
    submit(engine, "slow", adapter_files.identify("slow", str(tmp_path / "slow")))
    submit(engine, "stream", None)
    while "stream" in engine.scheduler.requests:
        engine.core.post_step(engine.core.step_fn()[1])
    assert not engine.scheduler.requests["slow"].num_computed_tokens
    (tmp_path / "gate").touch()
    assert len(finish(engine).tokens) == 4


def test_overwriting_its_files_leaves_a_loaded_adapter_as_it_was(engine, tmp_path):
    (model := adapted()).save_pretrained(tmp_path)
    kept, other = (adapter_files.identify(name, str(tmp_path)) for name in ("kept", "other"))
    for adapter in kept, other:  # The second takes the first's place on the device.
        assert_as_peft(run(engine, adapter), model)
    with (tmp_path / WEIGHTS).open("r+b") as file:
        file.write(bytes((tmp_path / WEIGHTS).stat().st_size))
    assert_as_peft(run(engine, kept), model)


def test_lora_requests_info_names_the_adapters_that_run_and_wait_now(engine, tmp_path):
    def named():
        (info,) = [m for m in metrics.unpack(stats.pack()) if m.name == "vllm:lora_requests_info"]
        (sample,) = info.samples
        return [sample.labels[f"{state}_lora_adapters"] for state in ("running", "waiting")]

    made()(tmp_path)
    stats = EngineStats(engine.scheduler, engine.scheduler.tally)
    for name in "ab":
        submit(engine, name, adapter_files.identify(name, str(tmp_path)))
    assert named() == ["", "a,b"]
    while not engine.scheduler.running:
        engine.core.post_step(engine.core.step_fn()[1])
    assert sorted(named()) == ["a", "b"]
    finish(engine)
    assert named() == ["", ""]
