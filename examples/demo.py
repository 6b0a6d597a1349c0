"""Start `vllm serve` with blockq, ask it a question, and stop it.

python examples/demo.py [MODEL [MORE VLLM ARGUMENTS]]
"""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from chat import chat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 1200

# None of these is needed by blockq. They make the server start soon and share its machine.
SMALL = [
    "--max-model-len=512",
    "--max-num-seqs=4",
    "--kv-cache-memory-bytes=268435456",
    "--gpu-memory-utilization=0.05",
    *([] if torch.cuda.is_available() else ["--enforce-eager"]),
]


@contextmanager
def serve(log: Path, model: str, *arguments: str) -> Iterator[str]:
    """Run a server on a free loopback port, and yield its URL once it is up."""
    claim = socket.socket()  # held, or another program could take the port as the server imports
    claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    claim.bind(("127.0.0.1", 0))
    host, port = claim.getsockname()
    command = ["vllm", "serve", model, "--quantization=blockq", f"--host={host}", f"--port={port}"]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, *SMALL, *arguments],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": host},
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in log.read_text():
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start. Its log:\n{log.read_text()}")
            time.sleep(1)
        yield f"http://{host}:{port}"
    finally:
        claim.close()
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def main(model: str = MODEL, *arguments: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server stops too
    with TemporaryDirectory() as folder:
        log = Path(folder, "server.log")
        print(f"Starting vllm serve {model} --quantization blockq, logging to {log}", flush=True)
        with serve(log, model, *arguments) as url:
            chat(url)
        print(*re.findall(r"blockq: weights.*", log.read_text()), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
