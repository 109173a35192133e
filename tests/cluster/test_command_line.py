"""What `paceline serve` makes of its words. The launch itself is left out."""

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.config import DEFAULT_MODEL
from cluster.launch import launcher

CACHED_MODEL = "acme/chat-8b"


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Returns the result of the command, and the configuration that it would have launched."""
    launched = []
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    monkeypatch.setattr(launcher.Launch, "run", lambda self: launched.append(self._config))

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (snapshot := tmp_path / "models--acme--chat-8b/snapshots/main").mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    # The word after a key may be another, so the Hub must not be asked about it.
    monkeypatch.delattr("huggingface_hub.HfApi.repo_exists")
    monkeypatch.delattr("socket.getaddrinfo")

    def run(line):
        result = CliRunner().invoke(app, ["serve", *line.split()], catch_exceptions=False)
        assert "s3cret" not in result.output
        return result, launched.pop() if launched else None

    return run


def keys(config):
    return [key.reveal() for key in config.api_keys]


@pytest.mark.parametrize("model", ["", "a/b"])
@pytest.mark.parametrize(
    "spelling",
    [
        "--api-key s3cret1 -s3cret2",
        "--api_key s3cret1 -s3cret2",
        "--api-k s3cret1 -s3cret2",
        "--api-key=s3cret1 -s3cret2",
        "--api-key s3cret1 --api_ke=-s3cret2",
    ],
)
def test_every_word_after_api_key_is_a_key(serve, model, spelling):
    _, config = serve(f"{model} --served-model-name chat {spelling} -tp 1 --port 9")
    assert keys(config) == ["s3cret1", "-s3cret2"]
    assert config.vllm_args == ["--served-model-name", "chat", "-tp", "1"]
    assert (config.model, config.port) == (model or DEFAULT_MODEL, 9)


@pytest.mark.parametrize("model", ["folder", CACHED_MODEL, "s3://bucket/model"])
@pytest.mark.parametrize("flag", ["--api-key s3cret", "--api-key=s3cret"])
def test_a_model_after_the_key_is_still_the_model(serve, flag, model):
    result, config = serve(f"{flag} {model} --max-model-len 9")
    assert (config.model, keys(config)) == (model, ["s3cret"])
    assert "names a model" in result.stderr


def test_with_no_model_named_the_user_is_told_that_all_words_are_keys(serve):
    result, config = serve("--api-key s3cret1 s3cret2")
    assert keys(config) == ["s3cret1", "s3cret2"]
    assert "taken as a key" in result.stderr


@pytest.mark.parametrize("named", ["a/b", "--model a/b", "--model=a/b"])
def test_once_the_model_is_named_a_key_may_look_like_one(serve, named):
    result, config = serve(f"{named} --api-key s3cret folder")
    assert (config.model, keys(config), result.stderr) == ("a/b", ["s3cret", "folder"], "")


def test_a_word_after_a_flag_of_paceline_does_not_join_an_earlier_flag_of_vllm(serve):
    _, config = serve("--served-model-name chat --port 9 --no-steady-decode a/b")
    assert (config.model, config.vllm_args) == ("a/b", ["--served-model-name", "chat"])


def test_keys_on_the_command_line_replace_all_those_of_the_file(serve, tmp_path):
    (tmp_path / "c.yaml").write_text("api-key: old\nvllm_args: [--api-key, older]")
    assert keys(serve("--config c.yaml --api-key s3cret")[1]) == ["s3cret"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--api-key s3cret1 s3cret/2", "looks like a model"),
        ("a/b --api-key s3cret1 --port 9 s3cret2", "Several words follow no flag"),
        ("--api-key --port 9", "needs a key"),
        ("--api-key=", "--api-key is empty"),
        ("--port --api-key=s3cret", "--port needs a value"),
        ("--name a#b", "--name takes"),
    ],
)
def test_an_unclear_line_is_refused_and_no_key_is_shown(serve, line, cause):
    result, config = serve(line)
    assert (result.exit_code, config) == (1, None)
    assert cause in result.stderr


@pytest.mark.parametrize("words", [["s3cret1", "s3cret2"], ["s3cret\n1"]])
def test_status_shows_no_key_either(words):
    result = CliRunner().invoke(app, ["status", "--url", "127.0.0.1:1", "--api-key", *words])
    assert result.exit_code and "key" in result.output and "s3cret" not in result.output
