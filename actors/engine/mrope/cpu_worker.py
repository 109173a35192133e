"""The CPU worker, with token-major positions."""

from actors.engine.cpu.worker import CpuWorker  # isort: skip  # It must precede vLLM's runner.

from vllm.v1.worker.cpu.model_states import default

from actors.engine.mrope.cpu import CpuState
from actors.engine.mrope.install import replacing_rope_state


class TokenMajorCpuWorker(CpuWorker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with replacing_rope_state(self.model_runner, default, CpuState):
            super().load_model(load_dummy_weights=load_dummy_weights)
