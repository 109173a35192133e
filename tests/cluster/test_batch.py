"""`paceline batch`, against a small HTTP server that stands in for a gateway."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from cluster.batch import client
from cluster.cli import app

CLASSES = {"default": False, "nightly": True, "flex": True}


class Gateway(BaseHTTPRequestHandler):
    def do_GET(self):
        classes = {name: {"best_effort": is_so} for name, is_so in CLASSES.items()}
        self.reply(200, {"classes": classes, "replicas": [{}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, server = body["prompt"], self.server
        if self.headers["X-Service-Class"] not in server.allowed:
            return self.reply(403, {})
        server.asked[prompt] += 1
        if prompt == "busy" and server.asked[prompt] < 3:
            return self.reply([429, 503][server.asked[prompt] - 1], {})
        if prompt == "wrong":
            return self.reply(400, {"error": {"message": "Too long."}})
        return self.reply(200, {"id": "cmpl-1", "echo": body})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def gateway(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_S", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server:
        server.asked, server.allowed = Counter(), ["nightly"]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def batch(gateway, tmp_path):
    def run(content):
        (tmp_path / "in").write_bytes(content.encode() if isinstance(content, str) else content)
        url = f"127.0.0.1:{gateway.server_port}/v1"
        words = [str(tmp_path / "in"), "--output", str(run.output), "--url", url]
        return CliRunner().invoke(app, ["batch", *words, "--concurrency", "4"])

    run.output = tmp_path / "out"
    run.answers = lambda: [json.loads(line) for line in run.output.read_bytes().splitlines()]
    return run


def line(name, url="/v1/completions", **body):
    fields = {"custom_id": name, "method": "POST", "url": url, "body": {"prompt": name} | body}
    return json.dumps(fields, ensure_ascii=False) + "\n"


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.rstrip().encode("utf-16"),
    ],
    ids=["clean", "notepad", "powershell"],
)
def test_each_line_is_answered_however_the_file_was_saved(batch, save):
    names = ["busy", "café\u2028☕", *map(str, range(20))]
    assert batch(save("".join(line(name, stream=True) for name in names))).exit_code == 0
    echoes = {a["custom_id"]: a["response"]["body"]["echo"] for a in batch.answers()}
    assert echoes == {name: {"prompt": name} for name in names}


def test_a_bad_line_gets_its_own_error_and_the_rest_are_answered(batch):
    lines = [line("a"), "{oops\n", "[]\n", line("a"), line("b", "@evil/"), line("wrong"), line("é")]
    result = batch("".join(lines).encode("cp1252") + line("z").encode())
    assert result.exit_code == 0 and "8 lines, 6 with an error" in result.output
    errors = {
        int(a["id"].split("_")[2]): a["error"]["message"] for a in batch.answers() if a["error"]
    }
    causes = {2: "JSON", 3: "custom_id", 4: "earlier line", 5: "url", 6: "Too long", 7: "UTF-8"}
    assert errors.keys() == causes.keys()
    assert all(cause in errors[number] for number, cause in causes.items())


@pytest.mark.parametrize("kept_bytes", [0, 5, 40, 1000, -1])
def test_cut_off_at_any_byte_it_carries_on_and_answers_each_line_once(batch, gateway, kept_bytes):
    content = "".join([line("0"), "bad\n", *(line(str(n % 19)) for n in range(1, 20))])
    batch(content)
    ids, kept = sorted(a["id"] for a in batch.answers()), batch.output.read_bytes()[:kept_bytes]
    batch.output.write_bytes(kept)
    gateway.asked.clear()
    assert batch(content + line("added")).exit_code == 0
    assert sorted(a["id"] for a in batch.answers() if a["custom_id"] != "added") == ids
    done = [json.loads(text) for text in kept.split(b"\n")[:-1]]
    assert not any(gateway.asked[answer["custom_id"]] for answer in done if answer["response"])


@pytest.mark.parametrize("earlier", ["my notes", line("a"), None])
def test_an_output_that_holds_anything_else_is_left_untouched(batch, earlier):
    if earlier is None:
        batch(line("another input"))
    else:
        batch.output.write_text(earlier)
    before, result = batch.output.read_bytes(), batch(line("a"))
    assert (result.exit_code, batch.output.read_bytes()) == (1, before)
    assert "another --output" in result.output


def test_a_key_with_no_best_effort_class_stops_the_batch_before_any_line(batch, gateway):
    gateway.allowed = ["default"]
    result = batch(line("a"))
    assert (result.exit_code, batch.answers()) == (1, [])
    assert "no best-effort class" in result.output
