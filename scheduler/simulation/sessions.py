"""Sessions for a closed loop, in which each turn waits for the answer before it."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

# Spans that are only ever shared together repeat one key, for at most this many tokens.
MOST_RUN_TOKENS = 2048


class Turn(NamedTuple):
    pause_ms: float
    """From the end of the answer before."""
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    """Its first tokens that equal those of the last prompt before it that was so long."""


class Session(NamedTuple):
    turns: Sequence[Turn]
    system_prompt: int = 0
    system_tokens: int = 0
    """Sessions with the same `system_prompt` share this many of their first tokens."""
    tenant: str = ""


@dataclass(frozen=True)
class SessionWorkload:
    sessions: Sequence[Session]
    span_tokens: int = 128

    @functools.cached_property
    def turns(self) -> list[Turn]:
        return [turn for session in self.sessions for turn in session.turns]

    def cut(self, longest_tokens: int, longest_pause_ms: float) -> "SessionWorkload":
        """Ends each session before its first turn that is too long, and shortens its pauses."""
        kept = []
        for session in self.sessions:
            turns = []
            for turn in session.turns:
                if turn.prompt_tokens + turn.output_tokens > longest_tokens:
                    break
                turns.append(turn._replace(pause_ms=min(turn.pause_ms, longest_pause_ms)))
            kept += [session._replace(turns=turns)] if turns else []
        return SessionWorkload(kept, self.span_tokens)

    def prefix_keys(self, session: Session, replay: int) -> Iterator[list[int]]:
        """Each turn's keys. Replays with different numbers share only their system prompts."""
        span, turns = self.span_tokens, session.turns
        run_spans, system = max(MOST_RUN_TOKENS // span, 1), session.system_tokens // span
        # A run ends wherever some turn ends, or goes its own way.
        ends = {n // span for t in turns for n in (t.prompt_tokens, t.prompt_tokens - 1, t[3])}
        ends = {end for end in ends if end > system} | {system}
        edges = sorted(ends.union(range(0, max(ends), run_spans)))
        earlier: list[list[int]] = [[]]
        for number, turn in enumerate(turns):
            spans = turn.prompt_tokens // span
            shared = min(turn.shared_tokens // span, spans, len(earlier[0]))
            keys = next(keys for keys in reversed(earlier) if len(keys) >= shared)[:shared]
            for start, end in pairwise(edges):
                if (count := min(end, spans) - max(start, shared)) > 0:
                    owner = (session.system_prompt,) if end <= system else (replay, number)
                    keys += [hash((*owner, end))] * count
            earlier = [*(longer for longer in earlier if len(longer) > spans), keys]
            yield keys
