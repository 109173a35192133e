"""Devices, messages and seeded workloads for the scheduler's tests."""

import random
import zlib
from dataclasses import fields, replace

from cluster.planning.profiles import A100_40, H100
from scheduler.admission.core import Admission
from scheduler.admission.fleet.lag import Lag
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.messages import Placement, PrefixChanges, Report, Shape, Ticket
from scheduler.simulation.workload import Profile, Request, Workload
from scheduler.step_time import StepTime
from scheduler.targets import Targets
from scheduler.worker.pacer import Pacer
from tests.scheduler.faults.queue_invariants import CheckedAdmission

SPAN = 128
# About what two cores make of a 135M model.
CPU = Profile("cpu", StepTime(60, 3, 6, 5e-3, 7e-4, 3), total_blocks=1024, chunk_size=2048)
DEVICES = H100, A100_40, CPU
# Four ranks. A third of a token's time is its own rank's, and all of them wait out the rest.
WIDE = replace(
    H100, name="wide", ranks=4, step_time=StepTime(15, 0.03, 0.04, 5e-5, 1.2e-6, own_token_ms=0.01)
)
# An H100 and its targets at a twentieth of the speed, so that two minutes take few steps.
SLOW = replace(H100, name="slow", step_time=StepTime(138, 0.4, 0.5, 1e-3, 2.4e-5))
SLOW_TARGETS = Targets(1000, 10_000)


def exact_pacer(profile=H100, **targets):
    """A pacer that knows its device's step time, and knows that it does."""
    pacer = Pacer(Targets(**targets), profile.chunk_size, profile.block_size)
    pacer.timer.step_time, pacer.timer.error = profile.step_time, 0.0
    return pacer


def report(profile=H100, sequence=1, keys_added=(), keys_evicted=(), snapshot=False, **changes):
    """An idle replica's report, with changes to any field of it or of its shape."""
    shape = Shape(
        profile.chunk_size, profile.block_size, profile.total_blocks, profile.max_sequences
    )
    of_shape = {f.name: changes.pop(f.name) for f in fields(Shape) if f.name in changes}
    idle = Report(
        sequence=sequence,
        model="",
        shape=replace(shape, **of_shape),
        step_time=profile.step_time,
        step_error=0.03,
        free_blocks=profile.total_blocks,
        reserve_ratio=0.1,
        prefixes=PrefixChanges(keys_added, keys_evicted, snapshot or sequence == 1),
    )
    return replace(idle, **changes)


def no_room(sequence=1):
    return report(sequence=sequence, running=10, decodes=10, free_blocks=0)


def admission_over(targets=None, limits=None, **reports):
    admission = Admission(targets or Targets(), limits or QueueLimits(), 1, SPAN, Lag(0, 0))
    for replica_id, first_report in reports.items():
        admission.report(replica_id, first_report, 0)
    return admission


def checked_admission(targets=None, limits=None, **reports):
    """As `admission_over`, and every decision goes through the invariant checker."""
    admission = CheckedAdmission(targets or Targets(), limits or QueueLimits(), 1, SPAN, Lag(0, 0))
    for replica_id, first_report in reports.items():
        admission.report(replica_id, first_report, 0)
    return admission


def ticket(name, prompt_tokens=1000, gateway="gateway", **more):
    return Ticket(str(name), gateway, prompt_tokens, max_tokens=100, **more)


def placed(decisions):
    """Ticket to replica, in the order of placement."""
    return {d.ticket_id: d.replica_id for d in decisions if isinstance(d, Placement)}


def conversations(seed, requests, rate_rps=10.0, longest=4000, output=100, span=SPAN):
    """Requests of very mixed lengths, half of which go on from an earlier prompt."""
    rng, made, now_ms = random.Random(seed), [], 0.0
    for _ in range(requests):
        now_ms += rng.expovariate(rate_rps / 1000)
        tokens = int(20 * (longest / 20) ** rng.random())
        earlier = rng.choice(made[-20:]).prefix_keys if made and rng.random() < 0.5 else []
        # The last token is the request's own, so that no two prompts are the same.
        keys = earlier[: (tokens - 1) // span]
        keys += [rng.getrandbits(63) for _ in range(tokens // span - len(keys))]
        made.append(Request(now_ms, tokens, rng.randint(1, output), keys))
    return Workload(made, span)


def keys_of(name, tokens):
    """The prefix keys of a text. A longer one of the same name begins with it."""
    first = zlib.crc32(str(name).encode()) << 24
    return list(range(first, first + tokens // SPAN))


def turn(name, keys, **more):
    return ticket(name, len(keys) * SPAN + 1, prefix_keys=keys, **more)
