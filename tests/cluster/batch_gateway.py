"""A small HTTP server that stands in for a gateway, and applies the gateway's rule for classes."""

import json
import threading
from collections import Counter
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from actors.api.caller import Caller
from actors.api.errors import ApiError
from actors.gateway.access import choose_class

AUDIO = b"RIFF\x00\xff\r\n"


class Gateway(ThreadingHTTPServer):
    """Echoes each request, unless `scripts` has replies left for its prompt.

    A reply is the arguments of `_Handler.reply`, or None to drop the connection, or a function that
    is called before the echo. `health` has the next statuses of /health.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.classes = {"default": False, "nightly": True, "flex": True}
        self.allowed = ["nightly"]
        self.asked, self.scripts, self.health, self.history = Counter(), {}, iter(()), []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01]).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/cluster":
            classes = {name: {"best_effort": is_so} for name, is_so in self.server.classes.items()}
            self.reply(200, {"classes": classes, "replicas": [{}]})
        elif self.path == "/health":
            self.server.history.append(status := next(self.server.health, 200))
            self.reply(status, b"")
        else:
            is_found = self.path == "/audio" and "Authorization" not in self.headers
            self.reply(200 if is_found else 404, AUDIO)

    def do_POST(self):
        server, body = self.server, self.read_body()
        prompt, caller = body["prompt"], Caller(classes=server.allowed)
        targets = SimpleNamespace(class_names=[*server.classes], is_best_effort=server.classes.get)
        try:
            choose_class(caller, self.headers["X-Service-Class"], False, targets)
        except ApiError as error:
            self.reply(error.status, {"error": {"message": error.message}})
            return
        server.asked[prompt] += 1
        server.history.append(prompt)
        step = next(server.scripts.get(prompt, iter(())), lambda: None)
        if callable(step):
            step()
            echo = {"echo": body, "path": self.path, "class": caller.service_class}
            self.reply(200, {"id": "cmpl-1"} | echo)
        elif step is not None:
            self.reply(*step)

    def read_body(self):
        data, kind = (
            self.rfile.read(int(self.headers["Content-Length"])),
            self.headers["Content-Type"],
        )
        if kind == "application/json":
            return json.loads(data)
        form = message_from_bytes(
            f"Content-Type: {kind}\r\n\r\n".encode() + data, policy=policy.HTTP
        )
        return {
            part.get_param("name", header="Content-Disposition"): (
                part.get_payload(decode=True).decode("latin-1")
            )
            for part in form.iter_parts()
        }

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass
