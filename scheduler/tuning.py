"""Every tuned constant of the policy, with what it trades.

None of these is a setting: operators state targets, and these decide how the targets are pursued.
Each heading names the benchmarks whose workloads show the effect of a change. A time that is given
in gaps scales with the device; the seconds beside it are for the default 50 ms gap of a GPU.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tuning:
    # The length of a step. Benchmarks: `pace`, `goodput`, `long-prompt`.

    margin_errors: float = 4.0
    """A step is planned this many typical prediction errors short of its limit. The margin is lost
    to prefill, but one long step spoils every short answer in its batch."""
    max_margin: float = 1.0
    """The margin is at most this share of the planned time, so half of a limit is always used."""
    min_chunk_tokens: int = 16
    """The most urgent prompt gets this many tokens however small the grant. Beside streams that
    leave no time for them, it gets them only once it has aged."""
    min_chunk_share: float = 0.2
    """That least chunk takes at most this share of the gap, which matters only on a CPU."""
    min_prefill_share: float = 0.02
    """Forecasts assume that prefill gets at least this share of the time, to stay finite."""

    # Learning a device's step time. Benchmarks: `pace`, `long-prompt`.

    calibration_ms: float = 2500.0
    """The device time that start-up may spend on synthetic prompts. More delays a new replica."""
    extrapolation: int = 2
    """Beside streams, a step's prefill is at most this many times the largest yet timed. A slow
    device calibrates only on small chunks, so its first long prompt ramps up over a few steps."""
    fit_half_life_steps: int = 200
    """A step's weight in the fit halves in this many steps. Fewer would follow noise; more would
    be slow to follow a device that throttles."""
    fit_smoothness: float = 0.03
    """How strongly the curve's knots follow their neighbours, against a weight of 1 for a recent
    step. More smooths out noise, and real kinks with it."""
    fit_prior_weight: float = 0.002
    """How strongly a cost stays where calibration put it. It decides only what no step shows."""
    refit_steps: int = 512
    refit_ms: float = 8000.0
    """The model is fitted again after about this many steps or this long. A fit takes host time."""
    surprise: float = 0.12
    """A step this far from its prediction brings the next fit forward, and counts less in it."""
    surprises_to_rescale: int = 8
    """This many such steps in a row, all slow or all fast, mean that the device has changed speed.
    Fewer would take a burst of noise for that."""
    error_memory_steps: float = 400
    """The prediction error, which sets the margin, is averaged over this many full steps."""
    first_step_error: float = 0.045
    first_error_steps: float = 16
    """A new worker assumes this error, with the weight of this many steps. It is cautious, since
    the first long prompt is planned from calibration alone."""

    # KV blocks reserved for output. Benchmark: `goodput` on `long`.

    max_reserved_tokens: int = 4096
    """Reservations look no further than this, since many clients send no `max_tokens`."""
    cautious_reserve_ratio: float = 0.7
    bold_reserve_ratio: float = 0.098
    steps_to_bold: int = 600
    """A worker reserves the cautious share of each request's possible output, falling to the bold
    share over this many steps, as in SGLang. Reserving more admits fewer streams; reserving less
    causes preemptions."""
    reserve_rise_on_preemption: float = 0.1
    """Each preemption raises the share by this much."""

    # Speculative drafts. Benchmark: `pace` on `speculative`.

    draft_deadline_share: float = 0.5
    """Drafts are shortened until every prompt would finish within this share of its time left. The
    rest is for prompts yet to arrive, which admission places as if there were no drafts."""
    cheap_draft_share: float = 0.1
    """Drafts that take no more than this share of a step's spare time are kept under any backlog,
    because they end streams sooner at little cost to prefill."""
    draft_review_steps: int = 16
    """While the same number of streams only decode, the draft length is chosen again after this
    many steps. Choosing takes a pass over the batch."""

    # The order of a worker's prompts. Benchmark: `goodput` on `blend`.

    slack_lent: float = 0.1
    """A late prompt may use this share of the time that the on-time prompts can spare. The rest is
    kept for prompts that have yet to arrive."""
    patience_gaps: int = 200
    """A prompt this far past its deadline (10 s) no longer yields to those that are on time. On a
    worker it has aged: no other prompt starts before it."""
    aged_turn_steps: int = 4
    """An aged prompt goes first in one step of this many, whatever its priority."""
    first_attach_token_ms: float = 2.5e-4
    attach_memory_tokens: int = 200_000
    """The host visits each cached block of a prompt that starts, which delays the step. A worker
    assumes this time for a token, and gives a start with this many as much weight as all before."""

    # Ranks that step together. Benchmark: `wide`.

    rank_need_margin: float = 1.3
    """A rank asks for this many times the prefill that would just meet its deadlines. With less, a
    burst on other ranks makes it late; with more, steps are uneven and so carry fewer tokens."""

    # The queue. Benchmarks: `admission`, `soak`.

    most_holds: int = 16
    """Admission looks past this many waiters that cannot start yet. More would find further
    matches, but every review weighs each of them again."""
    review_ms: float = 15.0
    """How often that many holds are made again: about once for each round of reports."""
    pass_ms_per_waiter: float = 0.02
    """A pass over a long queue is made at most once in this much time for each request in it. That
    keeps such passes to a few percent of admission's time."""
    wait_gaps: int = 1200
    """A request is refused after waiting this long (60 s on a GPU, about 4 minutes on a CPU), or
    twice its first-token target if that is longer."""
    outage_wait_ms: float = 300_000.0
    """With no replica that holds it, it waits this long, which lets a replacement load its model.
    So does a prompt of over half a cache, since a replica's streams must end first."""
    oldest_turns: float = 8.0
    """In a queue of n, the waiters that move up get this many nths of the fleet's time. So nobody
    is passed over for long in a short queue, and under overload they take little from those that
    can be on time."""

    # Offers. Benchmarks: `ablate`, `goodput`, `placement`. Risks are in deadlines missed.

    horizon_steps: int = 3
    """A request leaves the queue once its replica can start it within this many steps. Sooner would
    guess at what the next reports will show; later could leave a step short of work."""
    stream_steps: int = 300
    """How many steps a stream is taken to last, which says how soon a full replica has room."""
    gap_price: float = 0.03
    """The price of one default gap (50 ms) of device time. More favours cached prefixes and fast
    devices over deadlines."""
    stream_tokens: int = 25
    """For each request that is on its replica already, a request is charged the time of this many
    prompt tokens on the fastest device (0.5 ms on an H100), since they lengthen each other's steps.
    It adds no capacity. It keeps streams spread when replicas have mislearned their speeds."""
    redone_weight: float = 4.0
    """Computing a session's context that another replica has is charged this many times more, for
    each request that it holds up. It also evicts contexts, so with less, moves set off further
    moves. Chosen on `agents`."""
    risk_power: int = 4
    """A prompt that will use the share u of its remaining time has a risk of u to this power:
    almost none while it has slack, and one whole miss at its deadline."""
    slack_cost: float = 2.0
    most_slack_seconds: float = 10.0
    """Overtaking a prompt also costs this, times the share of its slack that is taken, for each
    second that it still needs, up to the most. Without it, short prompts wear a long one's slack
    away one by one; with more, they crowd onto the other replicas."""
    crowding_risk: float = 0.1
    """The risk, on a full replica, that the next request finds no room. It keeps room on the fast
    replicas of a mixed fleet for the long prompts that only they can serve in time."""
    stall_risk: float = 0.3
    """The risk to each stream whose gap the load of an adapter overruns. One slow gap spoils a
    short answer. Chosen on `adapters`."""
    rival_share: float = 0.8
    """One tenant may push another tenant's prompt only this far towards its deadline."""
    decode_share_of_gap: float = 0.8
    """A replica takes no more streams once its decodes fill this share of the gap. The rest is for
    their growth, and for some prefill."""
    best_effort_spare_blocks: float = 0.05
    """Best-effort work leaves this share of a KV cache free. With less, most new prompts would
    preempt some of it; with more, it has too few streams to fill a step."""
    weigh_all_up_to: int = 8
    weighed_of_a_kind: int = 3
    """In a larger fleet, only this many of the lightest replicas are weighed, as many of the best
    cached, and one in rotation. That keeps a placement's cost flat, and may miss the very best."""

    # Sessions and the host cache. Benchmark: `agents`.

    saved_share: float = 0.1
    """This share of a device's cache is kept free and safe to reuse, by copying idle contexts to
    the host. More is held in both tiers; with less, a load waits for a copy to end."""
    first_pause_ms: float = 30_000.0
    latest_pause_weight: float = 0.3
    """A session is expected back after a running geometric mean of its pauses, which starts at the
    first figure and gives its latest pause this weight."""
    later_turns: float = 20.0
    use_half_life_ms: float = 60_000.0
    """A session stays where it is placed, so a replica is also charged the risk that this many of
    its later turns find no room: in its blocks, by their use over the last minutes, or in its
    caches. With more, sessions move for little gain."""
    working_set_share: float = 0.85
    crowded_set_share: float = 0.75
    """The seated sessions may fill the first share of the fleet's caches, less what waits for a
    seat, and at least the second. The rest is for contexts that have just lost their seats, and for
    replicas that have more than their part."""
    idle_seat_refills: float = 3.0
    """An idle session keeps its seat for as long as its replica takes to fill its part of the seats
    this many times. Sooner would give most of them away in their pauses, to be computed again."""
    strained_share: float = 0.1
    strain_half_life_ms: float = 10_000.0
    """While over this share of the recent seated turns start late, a session that is not cached
    waits though the caches have room. Computing it would slow them further."""
    short_context_gaps: int = 10
    """A context that is prefilled within this long (0.5 s) needs no seat."""
    seat_wait_ms: float = 480_000.0
    """The longest wait for a seat, which leaves two of a client's ten minutes for the rest. Each
    session that is let in must be computed again, so a shorter wait costs throughput."""
    seat_review_ms: float = 250.0
    """How often idle seats are freed, and the line moves."""

    # Grants and reports. Benchmarks: `goodput`, `admission`, `steady-decode`.

    clear_within_steps: int = 2
    """A small backlog is spread over this many steps, so that streams run faster meanwhile."""
    min_share_of_spare: float = 0.5
    """A grant is at least this share of a step's spare time, for whatever prompt comes next."""
    survey_every_ms: float = 100.0
    """How often admission totals the cluster's backlog, which takes a pass over all replicas."""
    admission_tick_ms: float = 50.0
    """How often admission reconsiders each grant: about once a step."""
    grant_tolerance: float = 0.1
    """A grant within this share of the one in force is not worth a message."""
    lifetime_gaps: int = 40
    min_lifetime_ms: float = 2000.0
    max_lifetime_ms: float = 20_000.0
    """A grant, or a placement that no report confirms, lapses after this long (2 s). It must
    outlast a report's round trip, and is how long a dead admission actor still limits workers."""
    busy_report_ms: float = 20.0
    """A worker with prompts or finished requests reports this often. A report costs host time."""
    steady_report_ms: float = 200.0
    """While the same streams only decode, the last report stays nearly true for this long."""
    idle_report_ms: float = 1000.0
    """An idle worker reports this often, which shows its watchdog that the engine is alive."""

    # Time that passes outside any plan. Benchmarks: `head-to-head`, `soak`.

    deadline_share: float = 0.98
    """Plans aim at this share of each first-token deadline, for errors of the step-time model."""
    lag_gaps: float = 2.0
    """They also aim this much sooner (0.1 s). An asynchronous engine runs a step ahead of its
    device and messages take time, which under overload would make every request just late."""
    max_lag_share: float = 0.3
    """That allowance takes at most this share of a deadline."""
    first_jitter_ms: float = 10.0
    """The part of each gap reserved for delivery jitter before the gateways have measured it."""
    max_jitter_share: float = 0.3
    """Reserve at most this share of the gap for jitter. What is reserved is lost to prefill."""
    jitter_safety: float = 1.5
    """Reserve this many times the measured peak, since the way on to the client is not measured."""
    jitter_stall_ratio: float = 3.0
    """A delay this many times the largest reserve is a one-off stall, and is ignored."""
    jitter_every_ms: float = 1000.0
    jitter_half_life_peaks: int = 100
    """Each gateway sends its peak this often, and the reserve halves after this many lower ones."""
    intake_behind_ms: float = 100.0
    intake_wait_ms: float = 60_000.0
    """A gateway reads its newest requests first once one has waited the first time to be read. It
    refuses one that has waited the second."""

    # Speakers. Tested in `tests/scheduler/faults/test_speech.py`.

    first_chunk_frames: int = 4
    longest_chunk_frames: int = 25
    """A short chunk of audio comes sooner, and a long one costs less for each frame."""
    audio_margin_ms: float = 100.0
    """A chunk is planned to come this long before its listener needs it."""
    read_tokens: int = 512
    """The most of a prompt that a speaker computes between two frames."""
    speaker_use: float = 0.7
    """A speaker's seats take this share of its time. The rest reads prompts, and fills buffers."""
    most_seats: int = 256
    best_effort_seats: float = 0.5
    """Best-effort answers may fill this share of a speaker."""
    speed_weight: float = 0.03
    """The weight of each task's time in a speaker's estimate of its speed."""

    # Demand for replicas. Tested in `tests/deploy/test_autoscaling.py`; no benchmark covers it.

    target_use: float = 0.8
    """The autoscaler aims to use this share of a replica's time, cache or sequence slots. The rest
    absorbs bursts while another replica starts."""
    clear_backlog_gaps: int = 200
    """A backlog asks for the replicas that would clear it in this long (10 s)."""
    load_half_life_gaps: int = 200
    """Placed prefill counts towards a replica's recent load with this half-life (10 s)."""

    # Failover. Benchmark: `soak`, and the fault simulation.

    crashes_to_suspect: int = 2
    deaths_to_suspect: int = 3
    """A request becomes a suspect once this many engines have crashed under it, or this many
    workers were lost in any way, with no token between. Its next try is its last. Fewer would
    blame bystanders; each one more lets a harmful request take another replica down."""
    gateway_tick_ms: float = 100.0
    """How often a gateway looks over its waiting streams. A moved one does not wait for this."""
    queued_siblings: int = 128
    """One request has at most this many of its streams in the queue. The rest wait in its gateway,
    so that it cannot crowd other requests out."""
    unadmitted_prompts: int = 2
    """With admission down, a gateway itself keeps this many prompts on each worker: enough that a
    worker has the next one at hand, and few enough that the queue stays in priority order."""


TUNING = Tuning()
