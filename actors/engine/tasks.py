"""What a model can be asked for, in vLLM's names, known without loading its weights."""

from vllm.config import ModelConfig

from actors.settings import StartupError


def tasks_of(model: ModelConfig) -> tuple[str, ...]:
    """Raises for a kind of model that is not served."""
    if model.is_encoder_decoder or model.is_diffusion:
        raise StartupError(f"{model.model} is an encoder-decoder or a diffusion model.")
    if model.runner_type == "generate":
        # Relies on vLLM's registry noting this of the model's class.
        transcribes = model._model_info.supports_transcription
        return ("generate", "transcription") if transcribes else ("generate",)
    task = {"bi-encoder": "embed", "cross-encoder": "classify"}.get(model.score_type)
    if (
        model.runner_type != "pooling"
        or task is None
        or model.pooler_config.task not in (None, task)
    ):
        raise StartupError(
            f"{model.model} neither generates, embeds a whole text nor scores a pair of them. "
            "Token-level pooling and late interaction are not served."
        )
    return (task,)
