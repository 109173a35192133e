"""Keeps what clients send out of vLLM's log lines, which quote it when a request is bad."""

import logging
import traceback

HIDDEN = "…"


class _WithoutText(logging.Filter):
    """Leaves a line's template, its numbers, and where its exception came from."""

    def filter(self, record: logging.LogRecord) -> bool:
        if not isinstance(record.msg, str):
            record.msg = type(record.msg).__name__
        if isinstance(record.args, tuple):
            record.args = tuple(a if isinstance(a, int | float) else HIDDEN for a in record.args)
        elif record.args:
            record.args = (HIDDEN,)  # One mapping, which logging unwraps.
        if record.exc_info and (error := record.exc_info[1]):
            record.exc_info, record.exc_text = None, without_message(error)
        return True


def without_message(error: BaseException) -> str:
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__


def hide_client_text() -> None:
    """Call once start-up is over: until then, nothing in a line can be a client's."""
    for handler in logging.getLogger("vllm").handlers:
        handler.addFilter(_WithoutText())
