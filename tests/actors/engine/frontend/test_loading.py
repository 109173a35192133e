"""A gateway's model that cannot be loaded at first, and can later."""

import asyncio
import shutil
import threading
from pathlib import Path
from unittest import mock

from huggingface_hub import try_to_load_from_cache

from actors.api.memory import MemoryBudget
from actors.common.messages import ModelTerms
from actors.config.settings import GatewaySettings, GroupSettings, Limits, ModelSettings
from actors.gateway import loading
from actors.gateway.model import ServedModel
from cluster.config import DEFAULT_MODEL
from scheduler.targets import Targets


def test_a_late_model_is_prepared_off_the_loop_and_copies_no_live_gateway(tmp_path, monkeypatch):
    threads = []

    class Unconnected(ServedModel):
        destination, start, join, configure = (
            None,
            mock.AsyncMock(),
            mock.Mock(),
            mock.AsyncMock(),
        )

        def __init__(self, *parts):
            super().__init__(*parts)
            threads.append(threading.current_thread())

    monkeypatch.setattr(loading, "ServedModel", Unconnected)
    monkeypatch.setattr(loading, "RETRY_S", 0.01)
    sources = {"late": str(tmp_path), "sound": DEFAULT_MODEL}
    groups = [GroupSettings("", None)]
    own = [ModelSettings(ModelTerms(n, labelled=True), s, [], groups) for n, s in sources.items()]
    settings = GatewaySettings(own, "127.0.0.1", None, [], Limits(), Targets(), None)
    models = loading.Models(settings, MemoryBudget(None), dict.fromkeys(sources, ()))
    monkeypatch.delattr("os.fork")

    async def load():
        await models.start(mock.Mock(), mock.Mock())
        assert list(models.catalog.broken) == ["late"]
        cached = Path(try_to_load_from_cache(DEFAULT_MODEL, "config.json")).parent
        shutil.copytree(cached, tmp_path, dirs_exist_ok=True, copy_function=link)
        retrying = asyncio.create_task(models.retry())
        for _ in range(1200):
            await asyncio.sleep(0.1)
            if not models.catalog.broken:
                break
        retrying.cancel()

    def link(source, target):
        Path(target).symlink_to(source)

    asyncio.run(load())
    assert [model.settings.terms.name for model in models.served] == ["sound", "late"]
    assert threads[0] is threading.current_thread() is not threads[1]
    for model in models.served:
        assert model.helper.spawner.alive
        model.helper.spawner.close()
