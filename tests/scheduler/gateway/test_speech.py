from scheduler.gateway.speech import Silenced, Speeches
from scheduler.messages import SpeechTicket, Voicing


def opened():
    speeches = Speeches("g", failover_ms=1000)
    return speeches, speeches.open(SpeechTicket("", "g", "", 10), None)


def test_nothing_is_spoken_from_a_call_of_a_tool_on():
    speeches, speech = opened()
    speeches.silent_tokens = {9}
    assert speeches.add_words(speech, [1, 2, 9, 3], last=False) == [1, 2]
    assert speech.has_all_words and speeches.add_words(speech, [4], last=True) is None


def test_an_answer_under_which_three_speakers_die_is_given_up_unless_it_made_progress():
    speeches, speech = opened()

    def dies(codes=None):
        speeches.voiced(Voicing(speech.ticket.id, "g", "speaker"))
        speeches.began(speech.ticket.id)
        if codes:
            speeches.spoken(speech.ticket.id, codes)
        return [each.cause for each in speeches.speaker_lost("speaker", True, 0)]

    assert [dies(), dies(), dies([[1]]), dies(), dies()] == [[], [], [], [], [Silenced.HARMFUL]]


def test_an_answer_that_started_without_admission_asks_for_a_seat_until_it_is_overdue():
    speeches, speech = opened()
    speeches.thinker_started(speech, 0)
    assert speeches.take_tickets() == [speech.ticket] and speeches.take_tickets() == []
    speeches.admission_joined()
    assert speeches.take_tickets() == [speech.ticket]
    assert speeches.overdue(1000) == []
    assert [each.cause for each in speeches.overdue(1001)] == [Silenced.NO_SPEAKER]
