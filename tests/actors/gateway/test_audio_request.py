import pytest

from actors.api.errors import ApiError
from actors.gateway.audio_request import SPEECH_ROUTE, AudioAsked, audio_for

ASKED = AudioAsked({"voice": "Ethan", "format": "wav"}, [])


@pytest.mark.parametrize(
    ("asked", "path", "voices", "offered"),
    [
        (ASKED, SPEECH_ROUTE, [], r'offers only `modalities: \["text"\]`'),
        (ASKED, "/v1/responses", ["ethan"], "Only /v1/chat/completions"),
        (AudioAsked(None, []), SPEECH_ROUTE, ["ethan"], "The voices are: ethan"),
        (AudioAsked({"voice": "ethan", "format": {}}, []), SPEECH_ROUTE, ["ethan"], "formats are"),
    ],
)
def test_audio_that_is_not_offered_gets_a_400_that_says_what_is(asked, path, voices, offered):
    with pytest.raises(ApiError, match=offered) as refused:
        audio_for(asked, path, 1, False, voices)
    assert refused.value.status == 400
