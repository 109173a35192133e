"""What `paceline serve --check` can learn of a model and its adapters without loading weights."""

from collections.abc import Mapping, Sequence

from actors.config.settings import StartupError
from actors.engine import adapter_files, arguments
from actors.engine.adapter_check import AdapterCheck
from actors.engine.frontend.config import gateway_config
from actors.engine.refusals import scheduler_faults
from actors.engine.tasks import tasks_of
from actors.engine.voices import speaking_config


def model_faults(
    model: str,
    flags: Sequence[str],
    groups: Sequence[Sequence[str]],
    adapters: Mapping[str, str],
    *,
    is_at_hand: bool,
    speech: bool = False,
) -> list[str]:
    """`is_at_hand` says that this machine has the model's config, or can fetch it."""
    faults = []
    try:
        check = AdapterCheck(model, flags, groups)
        adapters = check.flagged | dict(adapters)
        if is_at_hand:
            config = gateway_config(parsed := arguments.parse(model, flags))
            if parsed.enable_expert_parallel and not config.model_config.is_moe:
                raise StartupError(f"{model} has no experts: leave --enable-expert-parallel out.")
            tasks_of(config.model_config)
            if speech:
                speaking_config(config.model_config)
            found = [check.examine(name, source) for name, source in adapters.items()]
            return scheduler_faults(config) + [fault for fault in found if isinstance(fault, str)]
    except StartupError as error:
        faults.append(str(error))
    except Exception as error:  # vLLM and transformers raise errors of many kinds.
        faults.append(f"The model {model} cannot be loaded: {error}")
    return faults + missing_adapters(adapters)


def missing_adapters(adapters: Mapping[str, str]) -> list[str]:
    """All that can be said of the adapters of a model that cannot be read."""
    faults = []
    for name, source in adapters.items():
        try:
            adapter_files.identify(name, source)
        except OSError as error:
            faults.append(adapter_files.refusal(name, error))
    return faults
