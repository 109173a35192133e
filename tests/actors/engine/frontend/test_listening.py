import asyncio
import ssl

import pytest
from starlette.responses import Response

from actors.config.settings import StartupError
from actors.engine import arguments
from actors.engine.frontend.listening import listen
from benchmarks.harness.servers import free_port
from cluster.config import DEFAULT_MODEL
from tests.actors.in_process import in_a_loop
from tests.certificates import write_certificate


@in_a_loop
async def test_a_renewed_certificate_is_served_without_a_restart(tmp_path):
    key, certificate = write_certificate(tmp_path)
    flags = ["--ssl-keyfile", str(key), "--ssl-certfile", str(certificate), "--enable-ssl-refresh"]
    parsed, port = arguments.parse(DEFAULT_MODEL, flags), free_port()
    with pytest.raises(StartupError, match="without `port`"):
        listen(Response(), parsed, "127.0.0.1", None, 1)
    listener = listen(Response(), parsed, "127.0.0.1", port, 1)

    def served():
        return ssl.get_server_certificate(("127.0.0.1", port))

    first = await asyncio.to_thread(served)
    assert first == certificate.read_text()
    async with asyncio.timeout(60):
        while await asyncio.to_thread(served) == first:
            write_certificate(tmp_path)
            await asyncio.sleep(0.5)
    await listener.close()
