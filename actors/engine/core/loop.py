"""The engine's main loop: take messages, step, send each gateway its tokens, report."""

import logging
import queue
import socket
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass

from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import Request

from actors.common.messages import (
    Abort,
    Answer,
    Ask,
    Began,
    Disconnect,
    Drain,
    Granted,
    Message,
    Output,
    Reported,
    Resync,
    Run,
    Wake,
    decode,
)
from actors.engine import wire
from actors.engine.core.block_hashes import BlockHashes
from actors.engine.core.fatal import exit_engine
from actors.engine.core.startup import StartedEngine
from actors.engine.core.stats import EngineStats
from actors.engine.logs import hide_client_text
from actors.links.frames import FRAME_HEADER, frame
from scheduler.tuning import TUNING

logger = logging.getLogger(__name__)

# When the inbox is this full the reader thread blocks, and further messages wait in the socket.
INBOX_MESSAGES = 4096


@dataclass(frozen=True)
class _Arrival:
    """A new request, decoded on the reader thread, or the error that decoding it gave."""

    run: Run
    request: Request | RequestError
    at_s: float


class EngineLoop:
    """Only the main thread touches the scheduler. A reader thread passes it messages in `_inbox`.

    Relies on `EngineCore.step_fn`, `post_step` and `batch_queue`, as vLLM's own busy loop does.
    """

    def __init__(self, engine: StartedEngine, worker: socket.socket) -> None:
        self._core, self._scheduler, self._ready = engine.core, engine.scheduler, engine.ready
        self._lockstep = engine.lockstep
        self._worker = worker
        self._sending = threading.Lock()
        self._stats = EngineStats(engine.scheduler, engine.scheduler.tally)
        self._hashes = BlockHashes(engine.core)
        self._inbox: queue.Queue[Message | _Arrival] = queue.Queue(INBOX_MESSAGES)
        self._outbox: list[Message] = []
        self._draining = False
        self._snapshot = False

    def run(self) -> None:
        hide_client_text()
        self._send([self._ready])
        threading.Thread(target=self._read, name="worker-reader", daemon=True).start()
        while True:
            self.turn()

    def turn(self) -> None:
        self._take_messages()
        if lockstep := self._lockstep:
            if (step := lockstep.step_to_wake_for()) is not None:
                self._send([Wake(step)])
            lockstep.begin()
        executed = self.busy() and self._step()
        if self._scheduler.reporter.is_due(self._scheduler.now_ms(), idle=not self.busy()):
            self._report()
        if self._outbox:
            self._send(self._outbox)
            self._outbox.clear()
        if lockstep:
            lockstep.end(executed)

    def busy(self) -> bool:
        has_work = self._scheduler.has_requests() or self._core.batch_queue
        return bool(has_work or (self._lockstep and self._lockstep.is_awake))

    def _take_messages(self) -> None:
        """Handles the inbox. When idle, it first waits for a message."""
        messages = []
        try:
            messages.append(self._inbox.get(not self.busy(), TUNING.idle_report_ms / 1000))
            messages += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
        except queue.Empty:
            pass
        for message in messages:
            self._handle(message)

    def _handle(self, message: Message | _Arrival) -> None:
        scheduler = self._scheduler
        match message:
            case _Arrival(run, RequestError() as error):
                scheduler.reporter.received(run.id)
                self._refuse(run.client, run.id, error)
            case _Arrival(run, request, at_s):
                scheduler.expect(run, at_s * 1000)
                if run.listen and scheduler.listener:
                    scheduler.listener.add(request)
                self._core.add_request(request)
            case Abort(request_id):
                self._abort([request_id])
            case Disconnect(client):
                requests = scheduler.requests.items()
                self._abort([k for k, r in requests if r.client_index == client])
            case Granted(grant):
                scheduler.pacer.accept(grant, scheduler.now_ms())
            case Wake(step) if self._lockstep:
                self._lockstep.wake(step)
            case Resync():
                self._snapshot = True
            case Drain():
                self._draining = True

    def _refuse(self, client: int, request_id: str, error: RequestError) -> None:
        output = EngineCoreOutput(request_id, [], finish_reason=FinishReason.ERROR, error=error)
        self._emit(client, EngineCoreOutputs(outputs=[output]))

    def _abort(self, request_ids: list[str]) -> None:
        for request in filter(None, map(self._scheduler.requests.get, request_ids)):
            # vLLM would still compile its grammar. Relies on `_grammar` being that job's future.
            if isinstance(job := getattr(request.structured_output_request, "_grammar", 0), Future):
                job.cancel()
            if listener := self._scheduler.listener:
                listener.spans.pop(request.request_id, None)
        self._core.abort_requests(request_ids)

    def _step(self) -> bool:
        """Says whether the model has run."""
        by_client, executed = self._core.step_fn()
        self._core.post_step(executed)
        for client, outputs in by_client.items() if by_client else ():
            if outputs.scheduler_stats is not None:
                self._stats.record(outputs.scheduler_stats)
                outputs.scheduler_stats = None
            if (listener := self._scheduler.listener) and listener.spans:
                self._outbox += listener.heard_before(outputs.outputs, client)
            if outputs.outputs:
                self._emit(client, outputs)
        while (adapters := self._scheduler.adapters) and adapters.failed:
            request_id, reason = adapters.failed.popitem()
            client = self._scheduler.requests[request_id].client_index
            self._refuse(client, request_id, RequestError("validation_error", reason))
            self._abort([request_id])
        if not executed and not self._outbox and self._scheduler.has_unfinished_requests():
            # Every request waits for another thread, such as the grammar compiler. Yield the GIL.
            time.sleep(0.001)
        return bool(executed)

    def _emit(self, client: int, outputs: EngineCoreOutputs) -> None:
        payload, scheduler = wire.encode_outputs(outputs), self._scheduler
        self._outbox.append(Output(client, payload, scheduler.now_ms(), scheduler.pacer.rank))

    def _report(self) -> None:
        report = self._scheduler.report(draining=self._draining, snapshot=self._snapshot)
        self._outbox.append(Reported(report))
        self._snapshot = False

    def _send(self, messages: list[Message]) -> None:
        with self._sending:
            self._worker.sendall(frame(messages))

    def _read(self) -> None:
        """On its own thread, so that unpacking and hashing a prompt overlap the device's step."""
        stream = self._worker.makefile("rb")
        while header := stream.read(FRAME_HEADER.size):
            for message in decode(stream.read(*FRAME_HEADER.unpack(header))):
                self.receive(message)
        exit_engine("its worker has closed the connection.")

    def receive(self, message: Message) -> None:
        """Answers a scrape at once, even during a long step. All else waits for the next turn."""
        if isinstance(message, Ask):
            self._send([Answer(message.serial, self._stats.pack())])
        elif isinstance(message, Run):
            at_s = time.monotonic()
            self._send([Began(message.client, message.id)])
            self._inbox.put(_Arrival(message, self._prepare(message), at_s))
        else:
            self._inbox.put(message)

    def _prepare(self, run: Run) -> Request | RequestError:
        """Builds vLLM's request. A bad one gives an error for its client, and harms no other."""
        try:
            incoming = wire.decode_request(run.request)
            incoming.request_id, incoming.client_index = run.id, run.client
            incoming.priority = run.priority
            if run.seed is not None:
                incoming.sampling_params.seed = run.seed
            length, longest = len(incoming.prompt_token_ids), self._ready.max_model_len
            if incoming.lora_request and self._scheduler.adapters is None:
                raise ValueError("This replica was started without --enable-lora.")
            if length + len(run.delivered) + (incoming.pooling_params is None) > longest:
                raise ValueError(f"The replica holds at most {longest} tokens of a request.")
            if run.delivered:
                # The client already got the prompt's logprobs, with its first token.
                incoming.sampling_params.prompt_logprobs = None
            self._hashes.add_to(incoming, run.placement.hint.session if run.placement else 0)
            request, _ = self._core.preprocess_add_request(incoming)
        except Exception as error:
            logger.warning("Could not take a request (%s)", type(error).__name__)
            return RequestError("validation_error", str(error))
        if run.delivered:
            # The stream has failed over to here. vLLM resumes it as it would after a preemption:
            # it recomputes prompt and output, and does not count the prefill a second time.
            request.append_output_token_ids(list(run.delivered))
            request.num_preemptions, request.prefill_stats = 1, None
            # Given these, NIXL would match the longer request to the wrong remote blocks.
            request.kv_transfer_params = None
        return request
