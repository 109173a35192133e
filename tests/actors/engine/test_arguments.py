"""Every flag and variable of vLLM's HTTP server has been placed: it works, or it is refused."""

import dataclasses
import re
from pathlib import Path

import pytest
import vllm
from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs

from actors.config.settings import StartupError
from actors.engine import arguments, refusals
from cluster.config import DEFAULT_MODEL, validate
from cluster.config_file import read_config

FLAGS = {
    "read by the code of vLLM's that a gateway runs": """
        allow_credentials allowed_headers allowed_methods allowed_origins
        anthropic_disabled_thinking_effort chat_template chat_template_content_format cohere_format
        config default_chat_template_kwargs enable_auto_tool_choice enable_force_include_usage
        enable_per_request_metrics enable_prompt_tokens_details enable_request_id_headers
        exclude_tools_when_tool_choice_none fingerprint_mode fingerprint_value log_error_stack
        lora_modules
        max_tokenize_tokens middleware model_tag reasoning_effort_map response_role
        return_tokens_as_token_ids root_path sse_keep_alive_interval tool_call_parser
        tool_parser_plugin tool_server tool_strict_level trust_request_chat_template
        trust_request_mm_kwargs""",
    "given to the listener": """
        enable_ssl_refresh h11_max_header_count h11_max_incomplete_event_size ssl_ca_certs
        ssl_cert_reqs ssl_certfile ssl_ciphers ssl_keyfile uvicorn_log_level""",
    "turn off or shorten something that a gateway never has": """
        disable_access_log_for_endpoints disable_fastapi_docs disable_uvicorn_access_log
        enable_flash_late_interaction enable_log_deltas max_log_len""",
}
VARIABLES = {
    "read by the code of vLLM's that a gateway runs": """
        AUDIO_FETCH_TIMEOUT BATCH_INVARIANT CHAT_TEMPLATE_RENDER_TIMEOUT
        GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS GPT_OSS_SYSTEM_TOOL_MCP_LABELS IMAGE_FETCH_TIMEOUT
        MAX_AUDIO_CLIP_FILESIZE_MB MAX_AUDIO_DECODE_BYTES MAX_AUDIO_DECODE_DURATION_S
        MAX_AUDIO_PREPROCESS_WORKERS MAX_BAD_WORDS_TOTAL_TOKENS MAX_COMPLETION_PROMPTS
        MAX_IMAGE_PIXELS MAX_MEDIA_DOWNLOAD_SIZE_MB MAX_MEDIA_REQUEST_DECODE_BYTES
        MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB MAX_NUM_BAD_WORDS MAX_N_SEQUENCES MAX_STOP_STRINGS
        MAX_STOP_TOKEN_IDS MAX_TOKENIZE_TOKENS MEDIA_CACHE MEDIA_CACHE_MAX_SIZE_MB
        MEDIA_CACHE_TTL_HOURS MEDIA_FETCH_MAX_RETRIES MEDIA_LOADING_THREAD_COUNT
        MEDIA_URL_ALLOW_REDIRECTS SKIP_MODEL_NAME_VALIDATION SYSTEM_START_DATE
        TOOL_JSON_ERROR_AUTOMATIC_RETRY USE_EXPERIMENTAL_PARSER_CONTEXT V1_OUTPUT_PROC_CHUNK_SIZE
        VIDEO_FETCH_TIMEOUT VIDEO_LOADER_BACKEND""",
    "read by Paceline": "API_KEY HTTP_TIMEOUT_KEEP_ALIVE",
    "always so: a gateway shows no logo, and outlives engines": """
        DISABLE_LOG_LOGO KEEP_ALIVE_ON_ENGINE_DEATH""",
    "for the engine, for vLLM's build, or for another program": """
        CPU_KVCACHE_SPACE RUST_FRONTEND_PATH USE_PRECOMPILED USE_PRECOMPILED_RUST USE_RUST_BENCH
        WORKER_MULTIPROC_METHOD""",
}
SERVER_SOURCE = (
    *("entrypoints/**/*.py", "renderers/**/*.py", "multimodal/media/*.py", "connections.py"),
    *("v1/engine/async_llm.py", "v1/engine/*put_processor.py", "sampling_params.py"),
)


def test_every_flag_of_the_http_server_is_placed():
    engine_s = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    server_s = vars(arguments.parse(DEFAULT_MODEL, [])).keys() - engine_s
    accepted = {name for name in server_s if not refusals.reason_to_refuse(name, "set", None)}
    assert accepted == set(" ".join(FLAGS.values()).split())


def test_every_variable_of_the_http_server_is_placed():
    files = [path for files in SERVER_SOURCE for path in Path(vllm.__file__).parent.glob(files)]
    words = {word for path in files for word in re.findall(r"VLLM_\w+", path.read_text())}
    placed = {f"VLLM_{name}" for name in " ".join(VARIABLES.values()).split()}
    refused = {name for names in refusals.UNSUPPORTED_VARIABLES.values() for name in names}
    assert words & envs.environment_variables.keys() == placed | refused


def test_a_variable_is_refused_by_name_unless_it_asks_for_nothing(monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "0")
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
    with pytest.raises(StartupError, match=r"^VLLM_ENABLE_RESPONSES_API_STORE cannot [^.]*\.$"):
        arguments.parse(DEFAULT_MODEL, [])


def test_a_file_gives_the_values_that_vllm_s_own_reader_gives(tmp_path):
    (path := tmp_path / "vllm.yaml").write_text(
        "max-model-len: 4096\ndisable-log-stats: false\nenable-lora: false\nheadless: false\n"
        "enable-prefix-caching: false\nserved-model-name: []\ntrust_remote_code: true\n"
        "hf-overrides.rope_theta: 5\nlimit-mm-per-prompt: {image: 2}\nseed: 1\n"
    )
    ours = arguments.parse(DEFAULT_MODEL, validate(read_config(path)).vllm_args)
    theirs = arguments.parse(DEFAULT_MODEL, ["--config", str(path)])
    assert repr(ours) == repr(theirs) and ours.hf_overrides == {"rope_theta": 5}


def test_all_faults_are_named_at_once(tmp_path):
    flags = "--max-modl-len 5 --dtype float7 -r 2 --enable-auto-tool-choice --middleware no.such"
    (not_one := tmp_path / "cert.pem").write_text("words")
    faults = arguments.all_faults(
        [*flags.split(), "--ssl-certfile", str(not_one)],
        [([], [["--root-path", "/a", "--uds", "/b"]])],
    )
    named = "--max-modl-len --dtype --node-rank --ssl --middleware --tool-call --uds --root-path"
    assert all(name in fault for name, fault in zip(named.split(), faults, strict=True)), faults
