"""Refuses the request fields with which a client could make a worker connect to another host.

vLLM's KV and encoder-cache connectors fetch from whatever host these fields name. They are meant
for a trusted proxy in front of disaggregated prefill, which Paceline does not have.
"""

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")


def refuse_transfers(params: SamplingParams) -> None:
    """Relies on every route putting these fields, and all of `vllm_xargs`, in `extra_args`.

    `test_transfers.py` fails when a new vLLM has another field that could name a host.
    """
    for field in TRANSFER_FIELDS:
        if (params.extra_args or {}).get(field):
            raise VLLMValidationError(
                f"{field} is not accepted, because it can name a host for a worker to connect to. "
                "Leave it out of the request and of vllm_xargs.",
                parameter=field,
            )
