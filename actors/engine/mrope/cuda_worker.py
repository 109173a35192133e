"""vLLM's GPU worker, with token-major positions."""

from vllm.v1.worker.gpu.model_states import default
from vllm.v1.worker.gpu_worker import Worker

from actors.engine.mrope.cuda import CudaState
from actors.engine.mrope.install import replacing_rope_state


class TokenMajorCudaWorker(Worker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with replacing_rope_state(self.model_runner, default, CudaState):
            super().load_model(load_dummy_weights=load_dummy_weights)
