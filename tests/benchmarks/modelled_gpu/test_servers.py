"""The modelled GPU under `vllm serve`. tests/cluster/launch/ has the same check of Paceline."""

import pytest

from benchmarks.harness.servers import vllm_serve
from tests import hybrid

pytestmark = pytest.mark.engine


def test_a_client_can_check_the_tokens_and_logprobs_of_a_hybrid_model_with_drafts():
    with vllm_serve(1, *hybrid.FLAGS) as (server,):
        hybrid.check_tokens_and_logprobs(server.url)
