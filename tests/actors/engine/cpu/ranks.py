"""`python -m tests.actors.engine.cpu.ranks FOLDER...` runs each checkpoint on two ranks.

It is a program of its own so that it can fork its ranks, which spares each an import of vLLM.
"""

import json
import os
import sys
from pathlib import Path

PROMPT = list(range(100, 170))


def answer(llm, adapter=None):
    """The prompt and a greedy answer, with the logprob of each token but the first."""
    from vllm import SamplingParams

    options = SamplingParams(temperature=0, max_tokens=8, logprobs=0, prompt_logprobs=0)
    (result,) = llm.generate([PROMPT], options, lora_request=adapter, use_tqdm=False)
    tokens = [*PROMPT, *result.outputs[0].token_ids]
    reported = zip(
        tokens[1:], [*result.prompt_logprobs[1:], *result.outputs[0].logprobs], strict=True
    )
    return {"tokens": tokens, "logprobs": [each[token].logprob for token, each in reported]}


def main(folders):
    from vllm import LLM
    from vllm.lora.request import LoRARequest

    sizes = {"max_num_batched_tokens": 23, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**22}
    for folder in folders:
        adapted = (folder / "adapter").exists()
        options = sizes | {"enable_lora": adapted, "skip_tokenizer_init": True}
        llm = LLM(str(folder), dtype="float32", tensor_parallel_size=2, **options)
        answers = {"base": answer(llm)}
        if adapted:
            answers["adapter"] = answer(llm, LoRARequest("adapter", 1, str(folder / "adapter")))
        llm.llm_engine.engine_core.shutdown()
        (folder / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    os.environ.update(
        OMP_NUM_THREADS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="fork"
    )
    main([Path(name) for name in sys.argv[1:]])
