"""What an operator might pass to --middleware."""


async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["X-Stamp"] = "seen"
    return response
