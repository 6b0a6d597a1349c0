"""Stream an answer from a running server through the OpenAI API.

vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --quantization blockq --host 127.0.0.1
python examples/chat.py [URL]
"""

import sys

from openai import OpenAI

QUESTION = "What is the capital of France?"


def chat(url: str = "http://127.0.0.1:8000") -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key="unused")
    stream = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": QUESTION}],
        temperature=0,
        max_tokens=24,
        stream=True,
    )
    print(f"Question: {QUESTION}\nAnswer: ", end="")
    for chunk in stream:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    chat(*sys.argv[1:])
