"""Keeps refusals out of vLLM's log, and clients' text, which it quotes when a request is bad."""

import logging
import traceback

from vllm.exceptions import GracefulHTTPError

HIDDEN = "…"


class _WithoutText(logging.Filter):
    """Keeps a log line's format string, its numbers and its traceback, and hides other text."""

    def filter(self, record: logging.LogRecord) -> bool:
        if not isinstance(record.msg, str):
            record.msg = type(record.msg).__name__
        if isinstance(record.args, tuple):
            record.args = tuple(a if isinstance(a, int | float) else HIDDEN for a in record.args)
        elif record.args:
            record.args = (HIDDEN,)  # `logging` stores a lone dict argument without its tuple.
        if record.exc_info and (error := record.exc_info[1]):
            record.exc_info, record.exc_text = None, without_message(error)
        return True


def _is_not_a_refusal(record: logging.LogRecord) -> bool:
    """vLLM logs a traceback for each refused stream, which takes three times as long as refusing.

    Refusals are in the metrics and the request log.
    """
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, GracefulHTTPError) or error.http_status == 500


def without_message(error: BaseException) -> str:
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__


def hide_client_text() -> None:
    """Call this after start-up, whose log lines are useful in full and hold no client's text."""
    for handler in logging.getLogger("vllm").handlers:
        handler.addFilter(_is_not_a_refusal)
        handler.addFilter(_WithoutText())
