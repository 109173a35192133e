"""The speaker's models against transformers' `generate`, with no engine and no Ray."""

import json
from argparse import Namespace
from itertools import pairwise

import numpy as np
import pytest
import torch

from actors.common.messages import Speak, Words
from actors.config.settings import StartupError
from actors.speaker import vocoder, weights
from actors.speaker.studio import Studio
from tests import omni

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("one_thread")]

CHATS = [
    [{"role": "user", "content": "Say something."}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the tallest mountain? " * 70},
        {"role": "assistant", "content": "Everest."},
        {"role": "user", "content": "And the second?"},
    ],
    [{"role": "user", "content": "Count to ten, slowly."}],
]


def load(folder):
    given = Namespace(model=str(folder), revision=None, download_dir=None, hf_token=None)
    return weights.load(given, torch.device("cpu"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return omni.build(tmp_path_factory.mktemp("omni"), ends_at=25)


@pytest.fixture(scope="module")
def loaded(checkpoint):
    return load(checkpoint)


@pytest.fixture(scope="module")
def studio(loaded):
    return Studio(loaded, 4 << 20)


@pytest.fixture(scope="module")
def said(checkpoint):
    reference = omni.Reference(checkpoint)
    asked = zip(CHATS, (5, 12, 1), ("ethan", "chelsie", "ethan"), strict=True)
    return [(voice, *reference.say(chat, words, voice)) for chat, words, voice in asked]


def speak(studio, answers, seed=None, codes=(), apart=0):
    """Each answer joins `apart` tasks after the one before, and gets one word for each task."""
    spoken, news = {str(n): [] for n in range(len(answers))}, {}
    for n, (voice, prompt, words, *_) in enumerate(answers):
        own = [Speak(str(n), prompt, voice, seed, True, codes)]
        own += [Words(str(n), [word], False) for word in words] + [Words(str(n), [], True)]
        for at, message in enumerate(own, n * apart):
            news.setdefault(at, []).append(message)
    for at in range(max(news) + 200):
        for message in news.pop(at, ()):
            (studio.open if isinstance(message, Speak) else studio.add)(message)
        if (task := studio.pacer.next_task(0)) and (chunk := studio.perform(task)):
            spoken[chunk.id].append(chunk)
    assert studio.cache.free == studio.cache.total
    return list(spoken.values())


def codes_of(chunks):
    return [frame for chunk in chunks for frame in chunk.codes]


def error_in_steps(chunks, samples):
    pcm = np.frombuffer(b"".join(chunk.pcm for chunk in chunks), "<i2")
    assert len(pcm) == len(samples)
    return np.abs(pcm - samples.numpy() * 32767).max()


@pytest.mark.parametrize("apart", [0, 7, 200], ids=["together", "joining", "alone"])
def test_greedy_codes_and_audio_are_those_of_generate(studio, said, apart):
    assert len({len(codes) for *_, codes, _ in said}) > 1, "Some leave the batch before others."
    for chunks, (*_, codes, samples) in zip(speak(studio, said, apart=apart), said, strict=True):
        assert codes_of(chunks) == codes
        assert error_in_steps(chunks, samples) < 0.54
        assert [chunk.last for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        assert chunks[-1].is_cut == (len(codes) == 40)


@pytest.mark.parametrize("seed", [None, 7])
def test_another_speaker_carries_on_from_the_saved_codes(studio, said, seed):
    answer = max(said, key=lambda each: len(each[3]))
    ((first, *rest),) = speak(studio, [answer], seed)
    (resumed,) = speak(studio, [answer], seed, codes=first.codes)
    assert codes_of(resumed) == codes_of(rest) != []
    samples = np.frombuffer(b"".join(chunk.pcm for chunk in rest), "<i2") / 32767
    assert error_in_steps(resumed, torch.tensor(samples)) < 1.01


def test_a_seed_fixes_the_speech_whatever_else_is_in_the_batch(studio, said):
    (alone,), (in_batch, *_), (other,) = (
        speak(studio, answers, seed) for answers, seed in ((said[:1], 1), (said, 1), (said[:1], 2))
    )
    assert codes_of(alone) == codes_of(in_batch) != codes_of(other)


def test_an_answer_with_no_words_has_no_audio(studio, said):
    voice, prompt, *_ = said[0]
    studio.open(Speak("empty", prompt, voice, None, True))
    studio.add(Words("empty", [], True))
    spoken = studio.perform(studio.pacer.next_task(0))
    assert (spoken.pcm, spoken.last, studio.pacer.streams) == (b"", True, {})


def test_a_prompt_that_ends_in_a_user_s_turn_is_refused(studio, said):
    with pytest.raises(ValueError, match="assistant's turn"):
        studio.open(Speak("bad", said[0][1][:-3], "ethan", None, True))


@torch.inference_mode()
def chunked_error(code2wav, context):
    codes = torch.randint(omni.CODEBOOK, (70, 16), generator=torch.Generator().manual_seed(0))
    whole, own = code2wav(codes.T[None]).flatten(), vocoder.Vocoder(code2wav, context)
    edges = 0, 1, 5, 6, 19, 44, 70
    chunks = [own.render(codes[:end].tolist(), start) for start, end in pairwise(edges)]
    assert whole.std() > 0.01 and whole.abs().max() < 1
    streamed = torch.cat(chunks)
    return float((streamed - whole).abs().max()) if len(streamed) == len(whole) else np.inf


def test_streamed_audio_is_the_whole_decode(loaded):
    assert chunked_error(loaded.code2wav, vocoder.context_frames(loaded.code2wav)) < 1e-6


def test_that_check_sees_too_little_context_and_a_lost_edge(loaded, monkeypatch):
    assert 1e-6 < chunked_error(loaded.code2wav, 3) < np.inf
    render = vocoder.Vocoder.render
    monkeypatch.setattr(vocoder.Vocoder, "render", lambda *given: render(*given)[555:])
    assert chunked_error(loaded.code2wav, vocoder.context_frames(loaded.code2wav)) == np.inf


def test_it_opens_only_the_files_that_it_needs_and_names_a_missing_weight(checkpoint, tmp_path):
    index = json.loads((checkpoint / "model.safetensors.index.json").read_text())
    places = index["weight_map"]
    needed = {file for name, file in places.items() if name.startswith(weights.NEEDED)}
    assert needed < set(places.values())
    for name in *needed, "config.json":
        (tmp_path / name).symlink_to(checkpoint / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert load(tmp_path).sampling.max_new_tokens == 4096

    config = json.loads((checkpoint / "config.json").read_text())
    config["code2wav_config"]["num_hidden_layers"] += 1
    (tmp_path / "config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(
        StartupError, match=r"lacks the weight code2wav\.pre_transformer\.layers\.2"
    ):
        load(tmp_path)
