from starlette.responses import Response

from actors.api.memory import MemoryBudget
from actors.config.settings import Limits
from actors.gateway.access import Keyring
from actors.gateway.accounts import Accounts
from actors.gateway.catalog import Catalog, Destination
from actors.gateway.http import HttpApp
from actors.gateway.outcomes import Outcomes
from scheduler.targets import Targets


def http_app(
    vllm,
    keys=(),
    targets=None,
    sinks=(),
    model=None,
    catalog=None,
    tasks=None,
    names=("model",),
    memory=None,
    **limits,
):
    """The gateway's HTTP layer in front of `vllm`, which may be any ASGI application."""

    async def empty_page(_headers):
        return Response()

    pages = dict.fromkeys(("/health", "/metrics", "/cluster"), empty_page)
    keyring, outcomes = Keyring(keys), Outcomes()
    accounts = Accounts("model", keyring.tenants, outcomes.registry, sinks)
    in_force = targets or Targets()
    checks = keyring, Limits(**limits), memory or MemoryBudget(limits.get("memory_bytes"))
    tasks = tasks or ("generate", "embed", "classify", "transcription")
    only = Destination(names, tasks, model or vllm, model or vllm, accounts, lambda: in_force)
    return HttpApp(vllm, catalog or Catalog(only), pages, *checks, outcomes)
