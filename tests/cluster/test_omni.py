"""Media in and speech out, through a cluster. tests/actors/engine/test_media.py has more."""

import base64
import io
import json
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

from benchmarks.harness.listening import listen
from benchmarks.harness.servers import paceline, wait_for
from tests import omni, qwen
from tests.manual.pages import NUMBER, Page
from tests.media import CHUNK_TOKENS, ServedQwen

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("one_thread")]

FRAMES = 120
TEXT = [{"role": "user", "content": "Tell me a story."}]


@pytest.fixture(scope="module")
def served(tmp_path_factory, warm):
    folder = tmp_path_factory.mktemp("omni")
    checkpoint, log = omni.build(folder / "model", FRAMES, code_groups=4), folder / "log.jsonl"
    flags = ["--dtype", "float32", "--served-model-name", "qwen", "--max-model-len", "2000"]
    flags += ["--token-major-mrope", "--chunk-size", str(CHUNK_TOKENS), "--request-log", str(log)]
    config = {"speech": {"replicas": 2}}
    with paceline(*flags, model=str(checkpoint), config=config, **warm.variables) as server:
        server.request_log = log
        yield ServedQwen(server, "qwen3-omni", checkpoint, omni.Reference)


def ask(served, messages, words=6, format="pcm16", **fields):
    fields = {"audio": {"voice": "Ethan", "format": format}, "max_tokens": words} | fields
    return served.client.chat.completions.create(
        model="qwen",
        messages=messages,
        modalities=["text", "audio"],
        temperature=0,
        extra_body={"ignore_eos": True},
        **fields,
    )


def audio_of(chunk):
    audio = chunk.choices and chunk.choices[0].delta.audio
    return audio.to_dict() if audio else {}


def pcm_of(chunks):
    return b"".join(base64.b64decode(audio_of(chunk).get("data", "")) for chunk in chunks)


def is_what_generate_says(served, messages, pcm, words=6):
    """To within the rounding to 16 bits, which one other code would exceed a hundredfold."""
    *_, samples = served.reference.say(messages, words)
    ours = np.frombuffer(pcm, "<i2")
    return len(ours) == len(samples) and np.abs(ours - samples.numpy() * 32767).max() < 0.54


def logged(served, id):
    def lines():
        return map(json.loads, served.server.request_log.read_text().split("\n")[:-1])

    return wait_for(lambda: next((line for line in lines() if line["id"] == id), None), 30)


def is_idle(server):
    cluster = server.cluster()
    return (
        not any(s["streams"] for s in cluster["speakers"]) and not cluster["replicas"][0]["running"]
    )


def test_each_kind_of_media_in_chunks_and_after_a_prefix_hit(served):
    assert served.server.cluster()["replicas"][0]["chunk_size"] == CHUNK_TOKENS
    served.check_each_kind_in_chunks_and_after_a_prefix_hit()


def test_a_whole_answer_is_a_wav_whose_frames_are_counted(served):
    answer = ask(served, TEXT, format="wav")
    audio, usage = answer.choices[0].message.audio, answer.usage
    with wave.open(io.BytesIO(base64.b64decode(audio.data))) as file:
        assert (file.getframerate(), file.getnchannels()) == (24_000, 1)
        assert is_what_generate_says(served, TEXT, file.readframes(file.getnframes()))
    assert audio.transcript == served.ask(TEXT, 6).choices[0].message.content
    assert (usage.completion_tokens, usage.completion_tokens_details.audio_tokens) == (126, FRAMES)
    line = logged(served, answer.id)
    assert (line["completion_tokens"], line["audio_tokens"]) == (126, FRAMES)


def test_streamed_audio_begins_while_the_thinker_writes_and_ends_before_the_usage(served):
    chunks = list(ask(served, TEXT, 400, stream=True, stream_options={"include_usage": True}))
    has = [{key for key, value in audio_of(chunk).items() if value} for chunk in chunks]
    assert {"transcript"} in has[has.index({"data"}) :]
    assert has[0] == {"id"} and has[-3:] == [{"expires_at"}, set(), set()]
    assert chunks[-2].choices[0].finish_reason == "length"
    assert chunks[-1].usage.completion_tokens == 400 + FRAMES
    assert is_what_generate_says(served, TEXT, pcm_of(chunks), words=FRAMES)
    assert logged(served, chunks[0].id)["first_audio_ms"] > 0
    assert served.server.metric("paceline_first_audio_seconds_count") > 0


def test_the_client_s_own_helper_joins_a_stream_into_one_answer(served):
    options = {"modalities": ["text", "audio"], "audio": {"voice": "ethan", "format": "pcm16"}}
    options |= {"temperature": 0, "max_tokens": 6}
    with (
        served.client.chat.completions.stream(model="qwen", messages=TEXT, **options) as stream,
        pytest.raises(openai.LengthFinishReasonError) as cut,
    ):
        stream.get_final_completion()
    joined, whole = cut.value.completion.choices[0].message.audio, ask(served, TEXT)
    assert joined.transcript == whole.choices[0].message.audio.transcript
    assert len(joined.data) == len(whole.choices[0].message.audio.data)


def test_it_answers_each_kind_of_media_aloud_in_one_batch_and_after_a_prefix_hit(served):
    chats = [qwen.chat(qwen.audio(5)), qwen.chat(qwen.image(5), qwen.audio(6), qwen.video(5)), TEXT]
    served.ask(chats[0])  # Its blocks are cached, and its states are not.
    for cached in False, True:
        with ThreadPoolExecutor(len(chats)) as pool:
            answers = list(pool.map(lambda chat: ask(served, chat), chats))
        for chat, answer in zip(chats, answers, strict=True):
            pcm = base64.b64decode(answer.choices[0].message.audio.data)
            assert is_what_generate_says(served, chat, pcm)
        assert (answers[0].usage.prompt_tokens_details.cached_tokens >= 32) == cached


def test_that_check_sees_one_dropped_hidden_state(served):
    chat = qwen.chat(qwen.audio(5))
    pcm = base64.b64decode(ask(served, chat).choices[0].message.audio.data)
    projection = served.reference.model.talker.hidden_projection

    def dropped(_module, given):
        return given[0].index_fill(0, given[0].new_tensor([20]).long(), 0)

    with projection.register_forward_pre_hook(dropped):
        assert not is_what_generate_says(served, chat, pcm)


def test_an_earlier_answer_comes_back_as_its_transcript(served):
    said = ask(served, TEXT).choices[0].message
    plain = {"role": "assistant", "content": said.audio.transcript}
    answers = [ask(served, [*TEXT, earlier, *TEXT]) for earlier in (said, plain)]
    assert (
        len({(a.usage.prompt_tokens, a.choices[0].message.audio.transcript) for a in answers}) == 1
    )
    with pytest.raises(openai.BadRequestError, match="with its `transcript`"):
        ask(served, [*TEXT, {"role": "assistant", "audio": {"id": said.audio.id}}, *TEXT])


def test_a_heavy_request_is_spoken_too(served):
    chat, padding = qwen.chat(qwen.audio(7)), {"metadata": {"note": "a " * (1 << 20)}}
    assert is_what_generate_says(served, chat, pcm_of(ask(served, chat, stream=True, **padding)))


@pytest.mark.parametrize(
    ("fields", "offered"),
    [
        ({"audio": {"voice": "alloy", "format": "wav"}}, "The voices are: chelsie, ethan"),
        ({"format": "mp3"}, "pcm16"),
        ({"format": "wav", "stream": True}, "if the answer is not streamed"),
        ({"n": 2}, "can only be 1"),
        ({"stop": "."}, "`stop` cannot be used with audio"),
        ({"words": 5000, "stream": True}, "2000"),
    ],
)
def test_what_cannot_be_spoken_gets_a_400_that_says_what_is_offered(served, fields, offered):
    with pytest.raises(openai.BadRequestError, match=offered):
        ask(served, TEXT, **fields)


def test_a_client_that_leaves_frees_both_stages(served):
    with ask(served, TEXT, 1900, stream=True) as stream:
        id = next(chunk.id for chunk in stream if "data" in audio_of(chunk))
    line = logged(served, id)
    assert line["outcome"] == "cancelled" and line["completion_tokens"] < 1900
    assert line["audio_tokens"] < FRAMES
    wait_for(lambda: is_idle(served.server), 30)


def test_the_benchmark_s_listeners_hear_their_answers(served):
    assert listen(served.server.url, 2).startswith("2 at once: first audio after")


def test_talk_to_qwen3_omni(served, tmp_path):
    Page("talk").follow(tmp_path, url=served.server.url, varies=NUMBER, needs=["curl", "jq"])


def test_no_sample_is_lost_when_the_speaker_dies_and_then_the_thinker(served):
    wait_for(lambda: is_idle(served.server), 30)
    chat, picture = qwen.chat(qwen.audio(8)), qwen.chat(qwen.image(12))
    cluster = served.server.cluster()
    speakers = {speaker["id"]: psutil.Process(speaker["pid"]) for speaker in cluster["speakers"]}
    spoken, chunks = ask(served, chat, 700, stream=True), []
    while "data" not in audio_of(chunk := next(spoken)):
        chunks.append(chunk)
    # Stopped, neither stage can finish before the test has found which speaker to kill.
    stages = [psutil.Process(cluster["replicas"][0]["engine_pid"]), *speakers.values()]
    for process in stages:
        process.suspend()
    (busy,) = [
        speaker["id"] for speaker in served.server.cluster()["speakers"] if speaker["streams"]
    ]
    speakers[busy].kill()
    for process in stages:
        if process is not speakers[busy]:
            process.resume()

    tokens, logprobs = [], []
    for text in served.ask(picture, max_tokens=300, stream=True):
        if new := text.choices[0].logprobs:
            if not tokens:
                psutil.Process(cluster["replicas"][0]["pid"]).kill()
            tokens += text.choices[0].token_ids
            logprobs += [token.logprob for token in new.content]
    assert len(tokens) == 300 and served.server.metric("paceline_failovers_total") == 2
    assert served.reference.error(picture, tokens, logprobs) < qwen.TOLERANCE
    assert is_what_generate_says(served, chat, pcm_of([*chunks, chunk, *spoken]), words=FRAMES)
