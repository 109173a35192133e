"""Recognises a request as the next turn of a session, by its name or else by its prefix."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count

from scheduler.messages import Ticket
from scheduler.prefix_keys import common_spans
from scheduler.tuning import Tuning

# The sessions that were seen least recently are forgotten past either bound. Together they take
# about 60 MB, and cover 500 million tokens.
MOST_SESSIONS, MOST_KEYS = 50_000, 4_000_000


@dataclass(slots=True, eq=False)
class Session:
    """One conversation. It holds hashes and sizes, never text."""

    id: int
    tenant: str
    pause_ms: float
    """How long it usually takes to come back."""
    keys: Sequence[int] = ()
    """Those of its latest prompt."""
    tokens: int = 0
    shared_tokens: int = 0
    """How much of its latest prompt equals the one before."""
    system_tokens: int = 0
    """How much of it another session has too, such as a system prompt and tool definitions."""
    established: bool = False
    """It has a name, or has come back. Any other prompt may be all that its client ever sends."""
    mark: int = 0
    placed_ms: float | None = None
    """When its last turn was placed, until the next one arrives."""
    rank_id: str = ""

    @property
    def own_tokens(self) -> int:
        return self.tokens - self.system_tokens

    def is_at(self, ticket: Ticket) -> bool:
        """Whether the ticket is its latest prompt again: a retry, or another choice."""
        return self.tokens == ticket.prompt_tokens and self.keys[-1] == ticket.prefix_keys[-1]


class Sessions:
    """Holds the sessions seen lately. None is ever matched with another tenant's request."""

    def __init__(self, span_tokens: int, tuning: Tuning) -> None:
        self._span_tokens = span_tokens
        self._tuning = tuning
        self._sessions: OrderedDict[tuple[str, int], Session] = OrderedDict()
        self._keys = 0
        self._numbers = count()
        self._marked: dict[int, Session] = {}
        """Each session with no name, by a key near the end of its latest prompt."""
        self._by_first_key: dict[int, tuple[Session, Session | None]] = {}
        """The last two sessions whose prompts began with each key."""

    def __len__(self) -> int:
        return len(self._sessions)

    def turn_of(self, ticket: Ticket, now_ms: float) -> Session | None:
        """Takes note of a request. A prompt with no whole span has nothing to keep cached."""
        if not ticket.prefix_keys:
            return None
        session = self._find(ticket)
        if not session.is_at(ticket):
            self._follow(session, ticket, now_ms)
        self._sessions.move_to_end((session.tenant, session.id))
        while len(self._sessions) > MOST_SESSIONS or self._keys > MOST_KEYS:
            self._unlist(self._sessions.popitem(last=False)[1])
        return session

    def _find(self, ticket: Ticket) -> Session:
        keys, marked = ticket.prefix_keys, self._marked
        # An agent's asides, such as asking for a title, have its name but begin differently.
        id = hash((ticket.session, keys[0]))
        if not ticket.session:
            for key in compress(reversed(keys), map(marked.get, reversed(keys))):
                found = marked[key]
                # A turn is longer than the one before. Prompts filled into one template may not be.
                follows = found.tokens < ticket.prompt_tokens or found.is_at(ticket)
                if follows and found.tenant == ticket.tenant:
                    return found
            id = hash((next(self._numbers), keys[-1]))
        if (session := self._sessions.get((ticket.tenant, id))) is None:
            session = Session(id, ticket.tenant, self._tuning.first_pause_ms)
            self._sessions[ticket.tenant, id] = session
        return session

    def _follow(self, session: Session, ticket: Ticket, now_ms: float) -> None:
        keys, span_tokens = ticket.prefix_keys, self._span_tokens
        if session.placed_ms is not None:
            change = max(now_ms - session.placed_ms, 1) / session.pause_ms
            session.pause_ms *= change**self._tuning.latest_pause_weight
            session.placed_ms = None
        session.established = bool(ticket.session or session.keys)
        session.shared_tokens = span_tokens * common_spans(keys, session.keys)

        last, before = self._by_first_key.get(keys[0], (None, None))
        other = before if last is session else last
        session.system_tokens = span_tokens * common_spans(keys, other.keys if other else ())
        self._unlist(session)
        self._by_first_key[keys[0]] = session, other
        session.keys, session.tokens = array("q", keys), ticket.prompt_tokens
        self._keys += len(keys)
        if not ticket.session:
            # The next prompt may differ in the last few tokens, which open the answer.
            at = max(len(keys) - 2, session.system_tokens // span_tokens)
            if at < len(keys):
                session.mark = keys[at]
                self._marked[keys[at]] = session

    def _unlist(self, session: Session) -> None:
        if self._marked.get(session.mark) is session:
            del self._marked[session.mark]
        if session.keys and self._by_first_key.get(session.keys[0], (None,))[0] is session:
            del self._by_first_key[session.keys[0]]
        self._keys -= len(session.keys)
        session.keys, session.tokens = (), 0
