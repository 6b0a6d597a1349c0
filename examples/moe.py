"""Generate with a mixture of experts: 4-bit experts, and 8 bits for the attention around them.

python examples/moe.py [MODEL]
"""

import sys

from vllm import LLM, SamplingParams
from vllm.platforms import current_platform


def main(model: str = "ibm-granite/granite-3.1-1b-a400m-instruct") -> None:
    llm = LLM(
        model,
        quantization="blockq",
        hf_overrides={"blockq": {"overrides": {"*.self_attn.*": {"bits": 8}}}},
        # The rest only makes the engine start soon and share its machine.
        max_model_len=256,
        max_num_seqs=4,
        kv_cache_memory_bytes=1 << 28,
        gpu_memory_utilization=0.05,
        enforce_eager=current_platform.is_cpu(),
    )
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (reply,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=24), use_tqdm=False)
    print(f"Answer: {reply.outputs[0].text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
