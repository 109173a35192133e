import pytest

from actors.config.settings import GroupSettings, ModelSettings
from actors.engine.frontend.lengths import gateway_flags, groups_of

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    ("typed", "lengths", "longest"),
    [
        (["8K", "128K"], [8192, 131_072], ["--max-model-len", "131072"]),
        (["8192", "-1"], [8192, None], ["--max-model-len", "auto"]),
        (["8k", None], [8000, None], []),
    ],
)
def test_a_gateway_takes_what_its_longest_group_does(typed, lengths, longest):
    model = ModelSettings(None, "model", [], [GroupSettings("", word) for word in typed])
    assert [group.max_model_len for group in groups_of(model)] == lengths
    assert gateway_flags(model) == longest
