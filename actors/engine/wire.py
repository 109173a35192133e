"""vLLM's requests and outputs as bytes. The actors in between never look inside."""

import sys

from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.core_client import _with_packed_prompt
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

# With no tensor too large to inline, every message is a single frame.
_encoder = MsgpackEncoder(size_threshold=sys.maxsize)
_requests = MsgpackDecoder(EngineCoreRequest, share_mem=False)
_outputs = MsgpackDecoder(EngineCoreOutputs)


def packed(request: EngineCoreRequest) -> EngineCoreRequest:
    """With its prompt as an array. Relies on that being the form that the decoder expects."""
    return _with_packed_prompt(request)


def encode_request(request: EngineCoreRequest) -> bytes:
    (frame,) = _encoder.encode(packed(request))
    return frame


def decode_request(frame: bytes) -> EngineCoreRequest:
    return _requests.decode(frame)


def encode_outputs(outputs: EngineCoreOutputs) -> bytes:
    (frame,) = _encoder.encode(outputs)
    return frame


def decode_outputs(frame: bytes) -> EngineCoreOutputs:
    return _outputs.decode(frame)
