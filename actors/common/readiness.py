"""Tells a Kubernetes probe that this pod's engine takes requests."""

import asyncio
import os

PORT_VARIABLE = "PACELINE_READY_PORT"


async def open_ready_port() -> asyncio.Server | None:
    """Only if the pod names a port. Unlike a file, a port cannot outlive a worker that dies."""
    if (port := os.environ.get(PORT_VARIABLE)) is None:
        return None
    return await asyncio.start_server(
        lambda _, writer: writer.close(), port=int(port), reuse_port=True
    )
