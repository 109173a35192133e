"""`paceline batch`, against a small HTTP server that stands in for a gateway."""

import base64
import fcntl
import itertools
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cluster.batch import client, lines
from cluster.cli import app
from tests.cluster.batch_gateway import AUDIO, Gateway

RELEASED = Path(__file__).parents[1] / "released" / "0.2.0"
NAMES = [f"n{number}" for number in range(20)]
REFUSAL = 400, {"error": {"message": "Too long."}}
UNAVAILABLE = 503, {"error": {"message": "The model cannot be loaded."}}
OWN_500 = 500, {"error": {"message": "It broke."}}
SAVES = {
    "clean": str.encode,
    "no last newline": lambda text: text.rstrip().encode(),
    "notepad": lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.rstrip().encode("utf-16"),
    "big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
    "same length": lambda text: ("\n" + text.rstrip()).encode(),
}


@pytest.fixture
def gateway(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(client, "LONGEST_PAUSE_S", 0.002)
    with Gateway() as server:
        yield server
        server.shutdown()


@pytest.fixture
def batch(gateway, tmp_path):
    def run(content=None, concurrency=4):
        if content is not None:
            run.source.write_bytes(content.encode() if isinstance(content, str) else content)
        gateway.asked.clear()
        words = [run.source, "--output", run.output, "--url", f"{gateway.url[7:]}/v1"]
        words += ["--concurrency", concurrency, "--api-key", "secret"]
        return CliRunner().invoke(app, ["batch", *map(str, words)], catch_exceptions=False)

    run.source, run.output = tmp_path / "in", tmp_path / "out"
    run.answers = lambda: [json.loads(line) for line in run.output.read_bytes().splitlines()]
    run.names = lambda: sorted(answer["custom_id"] for answer in run.answers())
    run.bodies = lambda: {a["custom_id"]: a["response"]["body"] for a in run.answers()}
    return run


def line(name, url="/v1/completions", **body):
    fields = {"custom_id": name, "method": "POST", "url": url, "body": {"prompt": name} | body}
    return json.dumps(fields, ensure_ascii=False) + "\n"


def job(names=NAMES):
    return "".join(map(line, names))


def assert_stopped(result, cause):
    assert result.exit_code == 1 and cause in result.output, result.output


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_input_and_output_are_read_however_they_were_saved(batch, gateway, monkeypatch, save):
    monkeypatch.setattr(lines, "READ_BYTES", 7)
    names = ["café\u2028☕", "a", "b"]
    assert batch(save("".join(line(name, stream=True) for name in names))).exit_code == 0
    echoes = {name: body["echo"] for name, body in batch.bodies().items()}
    assert echoes == {name: {"prompt": name} for name in names}

    earlier = batch.answers()
    batch.output.write_bytes(save("".join(json.dumps(answer) + "\n" for answer in earlier)))
    assert batch("".join(line(name, stream=True) for name in [*names, "c"])).exit_code == 0
    assert (batch.answers()[:3], batch.names()) == (earlier, sorted([*names, "c"]))
    assert gateway.asked == {"c": 1}


def test_a_bad_line_gets_its_own_error_and_the_rest_are_answered(batch, monkeypatch):
    monkeypatch.setattr(lines, "READ_BYTES", 64)
    for module in "requests", "ledger":
        monkeypatch.setattr(f"cluster.batch.{module}.MAX_BYTES", 200)
    causes = {
        "{oops\n": "JSON",
        "[]\n": "line of its own",
        "{}\n": "custom_id",
        line("a"): "Line 1 has the same",
        line("b", "@evil/"): "url",
        line("c", ["/score"]): "url",
        line("é"): "UTF-8",
        line("long" * 500): "over 200",
        " " * 500 + line("indented"): "over 200",
        "\0\0\n": "JSON",
    }
    result = batch((line("a") + "".join(causes) + line("z")).encode("cp1252"))
    assert result.exit_code == 0 and "12 lines, 10 with an error" in result.output
    assert "The first error: Line 2: It is not one JSON object" in result.output
    failed = [answer for answer in batch.answers() if answer["error"]]
    for number, (answer, cause) in enumerate(zip(failed, causes.values(), strict=True), 2):
        message = answer["error"]["message"]
        assert message.startswith(f"Line {number}:") and cause in message
        assert answer["response"] is None


def test_a_refused_line_has_a_response_and_no_error(batch, gateway):
    gateway.scripts["a"] = iter([REFUSAL])
    said = batch(line("a")).output
    assert "1 with an error" in said and "'a' got 400" in said and "Too long." in said
    (answer,) = batch.answers()
    assert answer["response"] == {
        "status_code": 400,
        "request_id": answer["id"],
        "body": REFUSAL[1],
    }
    assert answer["error"] is None


def test_each_url_that_vllm_takes_is_taken(batch, gateway):
    same = ["/v1/chat/completions", "/v1/embeddings", "/score", "/rerank", "/v2/rerank"]
    routes = {url: url for url in same} | {"/v3/score": "/v1/score", "/a/rerank": "/v1/rerank"}
    audio = {
        "/v1/audio/transcriptions": f"data:audio/wav;base64,{base64.b64encode(AUDIO).decode()}",
        "/v1/audio/translations": f"{gateway.url}/audio",
    }
    fields = {"temperature": 0.5, "timestamp_granularities": ["word"], "language": None}
    content = "".join(line(url, url) for url in routes)
    content += "".join(line(url, url, file_url=file, **fields) for url, file in audio.items())
    assert batch(content).exit_code == 0
    bodies = batch.bodies()
    assert {url: body["path"] for url, body in bodies.items()} == routes | {u: u for u in audio}
    for url in audio:
        form = {"prompt": url, "temperature": "0.5", "timestamp_granularities[]": "word"}
        assert bodies[url]["echo"] == form | {"file": AUDIO.decode("latin-1")}


def test_audio_that_cannot_be_had_is_its_lines_error(batch, gateway):
    causes = {batch.source.as_uri(): "Give its", f"{gateway.url}/gone": "404", "data:": "not valid"}
    content = "".join(line(url[-20:], "/v1/audio/transcriptions", file_url=url) for url in causes)
    assert batch(content).exit_code == 0 and not gateway.asked
    for answer, cause in zip(batch.answers(), causes.values(), strict=True):
        assert cause in answer["error"]["message"]


def test_it_runs_in_the_best_effort_class_that_the_key_may_use_at_the_time(batch, gateway):
    def replace_class():
        gateway.allowed = None
        del gateway.classes["nightly"]

    gateway.scripts["b"] = iter([replace_class])
    assert batch(job("abc"), concurrency=1).exit_code == 0
    assert [body["class"] for body in batch.bodies().values()] == ["nightly", "nightly", "flex"]


def test_a_key_with_no_best_effort_class_stops_the_batch_before_any_line(batch, gateway):
    gateway.allowed = ["default"]
    assert_stopped(batch(line("a")), "no best-effort class")
    assert batch.answers() == []


def test_a_revoked_key_stops_the_batch_and_spoils_no_line(batch, gateway):
    gateway.scripts["b"] = iter([(401, {})])
    assert_stopped(batch(job("abc"), concurrency=1), "no longer takes this key")
    assert batch().exit_code == 0 and gateway.asked == {"b": 1, "c": 1}


@pytest.mark.parametrize(
    "replies",
    [
        [(500, b"Internal Server Error")] * 5,
        [UNAVAILABLE, None, (502, b"<html>"), (404, b"no backend"), (200, b"<html>"), (408, {})],
        [(200, b'{"id":', {"Content-Length": "99"})],
        [(429, {}, {"Retry-After": "9" * 400})] * 20,
        [OWN_500] * 2,
    ],
    ids=["end of a drain", "restart", "cut short", "busy", "passing fault"],
)
def test_a_failure_that_is_not_the_lines_own_is_never_stored(batch, gateway, replies):
    gateway.scripts["a"] = iter(replies)
    assert batch(job("ab")).exit_code == 0
    assert [answer["response"]["status_code"] for answer in batch.answers()] == [200, 200]
    assert gateway.asked == {"a": len(replies) + 1, "b": 1}


@pytest.mark.parametrize(("headers", "tries"), [({}, 3), ({"x-should-retry": "false"}, 1)])
def test_a_line_that_causes_a_500_is_given_up(batch, gateway, headers, tries):
    gateway.scripts["a"] = itertools.repeat((*OWN_500, headers))
    assert batch(line("a")).exit_code == 0
    assert (batch.bodies(), gateway.asked) == ({"a": OWN_500[1]}, {"a": tries})


def test_no_line_is_sent_while_the_whole_cluster_is_down(batch, gateway, monkeypatch):
    gateway.scripts["a"], gateway.health = iter([None]), iter([503, 503])
    assert batch(job("ab"), concurrency=1).exit_code == 0
    assert gateway.history == ["a", 503, 503, 200, "b", "a"]

    monkeypatch.setattr(client, "GIVE_UP_S", 0)
    gateway.scripts["c"], gateway.health = iter([None]), itertools.repeat(503)
    assert_stopped(batch(job("abc")), "has served nothing")


def test_lines_that_always_get_503_hold_up_no_other_and_stay_unanswered(
    batch, gateway, monkeypatch
):
    monkeypatch.setattr(client, "GIVE_UP_S", 0.05)
    gateway.scripts = dict.fromkeys(NAMES[:10], itertools.repeat(UNAVAILABLE))
    result = batch(job())
    assert_stopped(result, "Error: 10 of 20 lines have no answer")
    assert "cannot be loaded" in result.output and batch.names() == NAMES[10:]
    gateway.scripts.clear()
    assert batch().exit_code == 0 and sorted(gateway.asked) == NAMES[:10]


@pytest.mark.parametrize("ending", [b"", b"\n", b"\0" * 9])
@pytest.mark.parametrize("kept_bytes", [0, 5, 40, 1000, -2])
def test_cut_off_at_any_byte_it_answers_each_line_once(batch, gateway, kept_bytes, ending):
    content = line("0") + "bad\n" + job(str(n % 9) for n in range(1, 10))
    batch(content)
    ids, kept = sorted(a["id"] for a in batch.answers()), batch.output.read_bytes()[:kept_bytes]
    batch.output.write_bytes(kept + ending)
    assert batch(content + line("added")).exit_code == 0
    assert sorted(a["id"] for a in batch.answers() if a["custom_id"] != "added") == ids
    done = [json.loads(text) for text in kept.split(b"\n")[:-1]]
    assert not any(gateway.asked[answer["custom_id"]] for answer in done if answer["response"])


def test_mended_lines_lose_their_errors_and_moved_lines_keep_their_answers(
    batch, gateway, tmp_path
):
    (target := tmp_path / "target").touch(0o640)
    batch.output.symlink_to(target)
    gateway.scripts["wrong"] = iter([REFUSAL])
    batch(line("split").replace(" ", "\n", 1) + job(["a", "wrong", "a", "b"]))
    said = batch(job(["b", "split", "a"]) + line("wrong", n=1)).output
    assert "Removed 4 of the lines" in said and "4 lines, 0 with an error" in said
    assert batch.names() == ["a", "b", "split", "wrong"]
    assert gateway.asked == {"split": 1, "wrong": 1}
    assert batch.output.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out", "target"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda _: "my notes",
        lambda _: line("a"),
        lambda text: text + text,
        lambda text: text.replace("_1_", "_1_0"),
        lambda text: text.replace('"status_code"', '"status"'),
        lambda text: json.dumps(json.loads(text), indent=2),
    ],
    ids=["notes", "an input", "twice", "another input's", "other fields", "indented"],
)
def test_an_output_that_holds_anything_else_is_left_untouched(batch, spoil):
    batch(line("a"))
    batch.output.write_text(before := spoil(batch.output.read_text()))
    assert_stopped(batch(), "another --output")
    assert batch.output.read_text() == before


@pytest.mark.parametrize("change", ["replace", "truncate", "delete", "edit"])
@pytest.mark.parametrize("at", ["n9", NAMES[-1]])
def test_an_output_that_is_changed_during_a_run_ends_whole(batch, gateway, change, at):
    output = batch.output
    changes = {
        "replace": lambda: shutil.copy(output, output.with_name("new")).replace(output),
        "truncate": lambda: os.truncate(output, 500),
        "delete": output.unlink,
        "edit": lambda: output.write_text(output.read_text().partition("\n")[2].rstrip()),
    }
    gateway.scripts[at] = iter([changes[change]])
    assert batch(job(), concurrency=1).exit_code == 0
    assert batch.names() == sorted(NAMES)
    assert change != "replace" or gateway.asked.total() == len(NAMES)


@pytest.mark.parametrize("names", [NAMES[:5], [*NAMES, "added"], NAMES[::-1]])
def test_an_input_that_is_changed_during_a_run_is_an_error(batch, gateway, monkeypatch, names):
    monkeypatch.setattr(lines, "READ_BYTES", 64)
    gateway.scripts["n2"] = iter([lambda: batch.source.write_text(job(names))])
    assert_stopped(batch(job(), concurrency=1), "changed while the batch ran")
    assert batch(job([*NAMES, "added"])).exit_code == 0
    assert batch.names() == sorted([*NAMES, "added"])


def test_a_full_disk_is_named_and_leaves_whole_lines(batch):
    batch.source.write_text(job())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        result = batch()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_stopped(result, f"Cannot write to {batch.output}")
    assert 0 < len(batch.answers()) < len(NAMES)
    assert batch().exit_code == 0 and batch.names() == sorted(NAMES)


def test_ctrl_c_gives_status_130_and_loses_nothing(batch, gateway, request):
    # A shell starts its background jobs with this signal ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)

    gateway.scripts["b"] = iter([interrupt])
    assert batch(job("abc"), concurrency=1).exit_code == 130
    assert batch().exit_code == 0 and batch.names() == [*"abc"] and not gateway.asked["a"]


def test_a_second_run_is_kept_out_even_of_an_output_that_was_rewritten(batch, gateway):
    def lock():
        with batch.output.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                gateway.history.append("locked")

    batch.output.write_text("\n")
    gateway.scripts["a"] = iter([lock])
    assert batch(line("a")).exit_code == 0 and gateway.history == ["a", "locked"]
    with batch.output.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert_stopped(batch(), "Another `paceline batch`")


def test_files_that_cannot_serve_are_refused_by_name(batch, tmp_path):
    assert_stopped(batch(), "Cannot read")
    assert_stopped(batch("\n"), "has no requests")
    assert_stopped(batch(line("a").encode("utf-16-le")), "Save it as UTF-8")
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").hardlink_to(batch.source)
    causes = {link: "is the input", pipe: "plain file", tmp_path / "no" / "out": "Cannot use"}
    for batch.output, cause in causes.items():
        assert_stopped(batch(line("a")), cause)
        assert batch.source.read_text() == line("a")
    batch.source = pipe
    assert_stopped(batch(), "plain file")


def test_an_output_of_release_0_2_0_resumes_whole(batch, gateway):
    stored = (RELEASED / "batch-output.jsonl").read_bytes()
    batch.output.write_bytes(stored)
    result = batch((RELEASED / "batch-input.jsonl").read_bytes())
    assert result.exit_code == 0 and "6 lines, 3 with an error" in result.output
    assert batch.output.read_bytes().startswith(stored) and gateway.asked == {"unanswered": 1}
