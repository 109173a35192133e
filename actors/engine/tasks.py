"""What a model can be asked for, in vLLM's names, known without loading its weights."""

import re
from collections.abc import Collection

from vllm.config import ModelConfig

from actors.config.settings import StartupError

# vLLM's registry takes these for embedders, and learns otherwise only from their loaded poolers.
_SCORES_TOKENS = re.compile(r"For(TokenClassification|JointSchema|(Process)?RewardModel)$")
_SERVED = "Paceline serves decoders, and models that embed, classify or score whole texts."


def tasks_of(model: ModelConfig) -> tuple[str, ...]:
    """Raises for a kind of model that is not served."""
    if model.is_encoder_decoder or model.is_diffusion:
        kind = "a diffusion model" if model.is_diffusion else "an encoder-decoder model"
        raise StartupError(f"{model.model} cannot be served: it is {kind}. {_SERVED}")
    if model.runner_type == "generate":
        # Relies on vLLM's registry noting these of the model's class.
        if model._model_info.supports_transcription_only:
            return ("transcription",)
        transcribes = model._model_info.supports_transcription
        return ("generate", "transcription") if transcribes else ("generate",)
    task = {"bi-encoder": "embed", "cross-encoder": "classify"}.get(model.score_type)
    if (
        model.runner_type != "pooling"
        or task is None
        or model.pooler_config.task not in (None, task)
        or _SCORES_TOKENS.search(model.architecture)
    ):
        raise StartupError(
            f"{model.model} cannot be served: it gives a result for each token, as token-level "
            f"pooling and late interaction do. {_SERVED}"
        )
    return (task,)


def require_tasks(model: ModelConfig, loaded: Collection[str]) -> None:
    """`loaded` are the engine's own tasks. A gateway offers routes without asking for them."""
    if (task := tasks_of(model)[0]) not in loaded:
        tasks = ", ".join(loaded) or "none"
        raise StartupError(
            f"{model.model} cannot be served: it cannot {task}, and its tasks in vLLM are "
            f"{tasks}. {_SERVED}"
        )
