"""/v1/models over all of a gateway's models, and OpenAI's route for one entry, which vLLM lacks."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from actors.api.errors import unknown_model
from actors.api.responses import error_response

Cards = Callable[[], Awaitable[list[dict[str, Any]]]]


def add_model_routes(app: FastAPI, cards: Cards) -> None:
    async def show(request: Request) -> Response:
        if not (name := request.path_params.get("name")):
            return JSONResponse({"object": "list", "data": await cards()})
        card = next((card for card in await cards() if card["id"] == name), None)
        return JSONResponse(card) if card else error_response(unknown_model(name))

    app.router.routes[:0] = Route("/v1/models", show), Route("/v1/models/{name:path}", show)
