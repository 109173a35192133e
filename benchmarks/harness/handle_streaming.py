"""A baseline: Ray Serve with its defaults, and one handle stream for each request.

Its worker has no engine, tokenizer or API server, and only sends ready-made chunks at a GPU's pace.
A real one would cost more.
"""

import asyncio
import json
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from cluster.launch.private_ray import LOOPBACK, private_ray

CHUNK = f"data: {json.dumps({'choices': [{'text': ' word', 'token_ids': [1000]}]})}\n\n"


class Worker:
    def __init__(self, step_s: float) -> None:
        from actors.common.ray_compat import prepare_replica

        prepare_replica()
        self._step_s = step_s

    async def generate(self, tokens: int) -> AsyncIterator[str]:
        for _ in range(tokens):
            await asyncio.sleep(self._step_s)
            yield CHUNK


class Ingress:
    def __init__(self, worker: Any) -> None:
        from actors.common.ray_compat import prepare_replica

        prepare_replica()
        self._worker = worker.options(stream=True)

    async def __call__(self, request: Request) -> Response:
        if request.method == "GET":
            return Response()
        chunks = self._worker.generate.remote((await request.json())["max_tokens"])
        return StreamingResponse(chunks, media_type="text/event-stream")


def main(port: int, step_s: float) -> None:
    with private_ray():
        from ray import serve

        options = {"max_ongoing_requests": 1000, "ray_actor_options": {"num_cpus": 0}}
        serve.start(http_options={"host": LOOPBACK, "port": port})
        worker = serve.deployment(Worker, **options).bind(step_s)
        serve.run(serve.deployment(Ingress, **options).bind(worker))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        while True:
            signal.pause()


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
