"""A whole engine on the platform, with a tiny seeded Llama, and transformers as the reference."""

import json
import re

import pytest
import torch
import transformers as hf
from vllm import LLM, EngineArgs, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from actors.engine.cpu import limits

pytestmark = pytest.mark.engine

PROMPT = list(range(1000, 1070))
STOP = 2
SIZES = {
    "vocab_size": 49_152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "eos_token_id": STOP,
}


def save(config, folder):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    return model


def start(folder, dtype="float32", **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        sizes = {"max_num_batched_tokens": 23, "max_num_seqs": 8, "kv_cache_memory_bytes": 2**22}
        return LLM(str(folder), dtype=dtype, **sizes, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def model(folder):
    return save(hf.LlamaConfig(**SIZES), folder)


@pytest.fixture(scope="module")
def llm(model, folder):
    llm = start(folder)
    yield llm
    llm.llm_engine.engine_core.shutdown()


def generate(llm, prompt=PROMPT, **options):
    options = {"temperature": 0, "max_tokens": 12} | options
    return llm.generate([prompt], SamplingParams(**options), use_tqdm=False)[0]


def tokens(llm, prompt=PROMPT, **options):
    return list(generate(llm, prompt, **options).outputs[0].token_ids)


@torch.inference_mode()
def reference_logits(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0]


def assert_logprobs_match(llm, model):
    result = generate(llm, logprobs=3, prompt_logprobs=3)
    answer = result.outputs[0]
    sequence = [*PROMPT, *answer.token_ids]
    expected = reference_logits(model, sequence[:-1]).log_softmax(-1)
    assert list(answer.token_ids) == expected[len(PROMPT) - 1 :].argmax(-1).tolist()
    reported = [*result.prompt_logprobs[1:], *answer.logprobs]
    for token, ours, theirs in zip(sequence[1:], reported, expected, strict=True):
        assert set(ours) == {token, *theirs.topk(3).indices.tolist()}
        assert [each.logprob for each in ours.values()] == pytest.approx(
            theirs[list(ours)], abs=1e-4
        )


def test_logprobs_of_a_chunked_prompt_and_its_answer_match_transformers(llm, model):
    assert_logprobs_match(llm, model)


def test_a_seeded_answer_is_the_same_in_a_batch_and_when_continued(llm):
    options = {"temperature": 1.3, "top_p": 0.95, "top_k": 500, "min_p": 0.001, "max_tokens": 12}
    alone = tokens(llm, seed=5, **options)
    batch = llm.generate([PROMPT] * 3, [SamplingParams(seed=s, **options) for s in (4, 5, 6)])
    answers = [list(result.outputs[0].token_ids) for result in batch]
    assert [answer == alone for answer in answers] == [False, True, False]
    assert tokens(llm, PROMPT + alone[:5], seed=5, **options)[:7] == alone[5:]


def test_unseeded_answers_differ(llm):
    assert tokens(llm, temperature=1) != tokens(llm, temperature=1)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_sampling_narrowed_to_one_token_is_greedy(llm, narrowing):
    assert tokens(llm, temperature=2, **narrowing) == tokens(llm)


def test_bias_and_penalties_follow_their_formulas(llm, model):
    bias = {1001: 12.0, 7: 11.0, 8: 10.0}
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.7, "presence_penalty": 0.4}
    answer = tokens(llm, logit_bias=bias, max_tokens=20, **penalties)
    assert 1 < len(set(answer)) < len(answer)
    all_logits = reference_logits(model, PROMPT + answer).clone()
    for step, token in enumerate(answer):
        logits = all_logits[len(PROMPT) - 1 + step]
        logits[list(bias)] += torch.tensor(list(bias.values()))
        seen = list({*PROMPT, *answer[:step]})
        logits[seen] = torch.minimum(logits[seen] / 1.2, logits[seen] * 1.2)
        for earlier in set(answer[:step]):
            logits[earlier] -= 0.7 * answer[:step].count(earlier) + 0.4
        assert token == logits.argmax()


def test_min_tokens_holds_back_the_stop_for_exactly_that_long(llm):
    assert tokens(llm, logit_bias={STOP: 100}) == [STOP]
    assert tokens(llm, logit_bias={STOP: 100}, min_tokens=4).index(STOP) == 4


def test_only_allowed_tokens_are_drawn(llm):
    assert set(tokens(llm, temperature=2, seed=0, allowed_token_ids=[10, 20])) == {10, 20}


def test_structured_output_follows_its_schema(llm):
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 2, "maxItems": 2}
    grammar = StructuredOutputsParams(json=schema)
    options = {"temperature": 1, "seed": 0, "max_tokens": 150, "structured_outputs": grammar}
    answer = json.loads(generate(llm, **options).outputs[0].text)
    assert len(answer) == 2
    assert set(answer) <= {"a", "b"}


def test_a_finished_grammar_stops_despite_min_tokens(llm):
    grammar = StructuredOutputsParams(regex="[ab]")
    answer = generate(llm, min_tokens=8, structured_outputs=grammar).outputs[0]
    assert re.fullmatch("[ab]", answer.text)
    assert answer.finish_reason == "stop"


def test_an_answer_may_fill_the_models_whole_length(llm):
    assert len(tokens(llm, list(range(10, 260)), max_tokens=None, ignore_eos=True)) == 6


def test_weights_that_cannot_fit_are_refused_before_loading(llm):
    config = llm.llm_engine.vllm_config
    limits.check_room_for_weights(config, free=30 * 2**20)
    with pytest.raises(ValueError, match="Too little memory: the weights"):
        limits.check_room_for_weights(config, free=20 * 2**20)


def test_unsupported_features_are_refused_by_name(model, folder):
    config = EngineArgs(str(folder), enable_lora=True).create_engine_config()
    limits.refuse_unsupported(config)
    config.model_config.quantization = "fp8"
    with pytest.raises(ValueError, match="cannot serve with fp8 quantization"):
        limits.refuse_unsupported(config)


def test_sliding_windows_and_soft_caps_match_transformers(tmp_path):
    caps = {"attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 32}
    model = save(hf.Gemma2Config(**SIZES, sliding_window=20, **caps), tmp_path)
    llm = start(tmp_path)
    assert_logprobs_match(llm, model)
    llm.llm_engine.engine_core.shutdown()


def test_dense_layers_and_experts_run_on_a_processor_with_amx(tmp_path, monkeypatch):
    """There, vLLM gives bfloat16 weights to kernels that only its CPU build has."""
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    # Every token uses both experts, so that rounding cannot change its route.
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = save(hf.Qwen3MoeConfig(**SIZES, **experts, mlp_only_layers=[0]), tmp_path)
    llm = start(tmp_path, dtype="bfloat16")
    reported = generate(llm, prompt_logprobs=0).prompt_logprobs[1:]
    llm.llm_engine.engine_core.shutdown()
    expected = reference_logits(model, PROMPT[:-1]).log_softmax(-1)
    for token, ours, theirs in zip(PROMPT[1:], reported, expected, strict=True):
        assert ours[token].logprob == pytest.approx(theirs[token], abs=0.25)
