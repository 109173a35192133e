"""Tells admission what a gateway's requests have used, for tenants' shares and keys' quotas."""

from collections import Counter
from typing import NamedTuple

from actors.api.caller import Caller
from actors.common.clock import now_ms
from actors.common.messages import Spent, Used
from actors.links.admission_link import AdmissionLink
from scheduler.admission.queue.quotas import Quotas
from scheduler.messages import Quota, Usage


class Payer(NamedTuple):
    """The fields of a `Usage` that say whose it is."""

    tenant: str
    weight: float
    best_effort: bool
    quota: Quota | None


class Payments:
    """Holds the output that admission has not yet been told of.

    A request pays for its prompts as it first goes to a worker, and for its output as that comes.
    When it has ended, it pays or gets back the difference from its record.
    """

    def __init__(self, admission: AdmissionLink, own: Quotas) -> None:
        """`own` is the gateway's count, which outlasts admission's."""
        self.output: Counter[Payer] = Counter()
        self._admission = admission
        self._own = own

    def prompts(self, caller: Caller, tokens: int, run_id: str) -> None:
        if caller.quota is not None:
            caller.bill.paid += tokens
            self._admission.send(Spent(caller.quota, tokens, run_id))

    def report_output(self) -> None:
        if self.output:
            usages = [Usage(*payer, tokens) for payer, tokens in self.output.items()]
            self.output.clear()
            for usage in usages:
                self._own.spend(usage.quota, usage.tokens, now_ms())
            self._admission.send(Used(usages))

    def settle(self, caller: Caller) -> None:
        """Call it as the request and each of its streams end, in whichever order they do."""
        if caller.quota is None:
            return
        # At once, since the key's next request may go to another gateway.
        self.report_output()
        if (bill := caller.bill).total is not None:
            output_tokens = sum([stream.output_tokens for stream in caller.streams])
            if difference := bill.total - bill.paid - output_tokens:
                bill.paid += difference
                self._own.spend(caller.quota, difference, now_ms())
                self._admission.send(Spent(caller.quota, difference))
