"""Each model's part of the admission actor."""

from types import SimpleNamespace

from rich.console import Console

from actors.admission import status
from actors.admission.model import ModelAdmission
from actors.admission.serve_view import ServeView
from actors.common.live import LiveModel
from actors.common.messages import (
    Configured,
    EngineReady,
    GatewayJoined,
    ModelTerms,
    Placed,
    Released,
    Reported,
    SpeakerJoined,
    Stopping,
    Submit,
    Unusable,
    WorkerJoined,
)
from cluster.status import render
from scheduler.targets import Targets
from tests.scheduler.support import admission_over, no_room, report, ticket


class Mailbox(list):
    send = list.append


def joined(name, first_report, fingerprint="", **targets):
    model, gateway, worker = ModelAdmission(name, admission_over()), Mailbox(), Mailbox()
    model.join(gateway, GatewayJoined("gateway", 1, "node", ModelTerms(name), ""))
    model.receive("gateway", Configured([name], LiveModel(**targets)))
    engine = EngineReady(3, fingerprint, 4096, "cpu", None, [])
    model.join(worker, WorkerJoined(f"worker-{name}", "default", 2, "node", engine, name))
    model.retarget(Targets(40))
    model.receive(f"worker-{name}", Reported(first_report))
    return SimpleNamespace(model=model, gateway=gateway, worker=worker)


def test_a_full_model_s_queue_delays_no_other_and_each_has_its_own_targets():
    full, idle = joined("full", no_room(), gap_ms=90), joined("idle", report())
    for side, count in (full, 16), (idle, 1):
        for number in range(count):
            side.model.receive("gateway", Submit(ticket(number)))
        side.model.decide()
    assert not full.gateway and [type(message) for message in idle.gateway] == [Placed]
    models = status.describe([full.model, idle.model], Targets(40), ServeView(), 0)["models"]
    assert [(m["queued"], m["gap_ms"]) for m in models.values()] == [(16, 90), (0, 40)]


def test_a_worker_that_no_gateway_can_use_says_why_in_its_log_the_status_and_the_metrics():
    side = joined("chat", report(model="other"), fingerprint="other")
    cluster = status.describe([side.model], Targets(), ServeView(), 0)
    ((told,), (replica,)) = side.worker, cluster["replicas"]
    assert isinstance(told, Unusable) and "weights" in told.reason
    assert (replica["state"], replica["warnings"]) == ("unusable", [told.reason])
    samples = [s for m in status.gauges(cluster, True) for s in m.samples if s.value == 1]
    assert {"state": "unusable", "model": "chat"} in [sample.labels for sample in samples]


def test_the_status_view_names_each_replica_s_model_if_there_are_several():
    models = [joined(name, report()).model for name in ("chat", "embed")]
    from_a_gateway = status.describe(models, Targets(), ServeView(), 0) | {"refused_keys": []}
    with (console := Console(width=120)).capture() as captured:
        console.print(render(from_a_gateway))
    assert [line.split()[1] for line in captured.get().splitlines()[2:]] == [
        "model",
        "chat",
        "embed",
    ]


def test_the_last_speaker_of_the_old_weights_outlasts_the_old_gateways_as_a_replica_does():
    model, speaker = joined("omni", report(), fingerprint="old").model, Mailbox()
    model.join(Mailbox(), GatewayJoined("old gateway", 1, "node", ModelTerms("omni"), "old"))
    model.join(speaker, SpeakerJoined("speaker", 2, "node", "omni", "cpu", "old"))
    model.receive("speaker", Stopping())
    model.release(["speaker"], gateways_changing=True)
    assert not speaker
    model.leave("old gateway")
    model.release(["speaker"], gateways_changing=True)
    assert speaker == [Released()]
