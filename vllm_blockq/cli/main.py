"""The commands, and their errors as one line. Each imports PyTorch only when it runs."""

import errno
import io
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from vllm_blockq.cli.evaluate import evaluate
from vllm_blockq.cli.export import export
from vllm_blockq.cli.inspect import inspect
from vllm_blockq.cli.quantize import quantize

INTERRUPTED = 130

app = typer.Typer(
    help="Quantize a model once, and see what is stored and what it cost.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda flag: flag.replace("_", "-"),  # as the options are spelled
    },
)
app.command()(quantize)
app.command()(inspect)
app.command("eval")(evaluate)
app.command()(export)


def _print_version(asked: bool) -> None:
    if asked:
        print("blockq", version("vllm-blockq"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a path need not be text in the stream's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        with _unwinding():
            status = app(arguments, prog_name="blockq", standalone_mode=False) or 0
        _flush()
    except typer.TyperException as error:
        return _fail(f"{error.format_message().rstrip('.')}. See blockq --help.", error.exit_code)
    except KeyboardInterrupt:
        status = INTERRUPTED
    except SystemExit:
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        with suppress(OSError):
            _flush()
        return _fail(_cause(error), 1)
    return _fail("Interrupted.", status) if status == INTERRUPTED else status


@contextmanager
def _unwinding() -> Iterator[None]:
    """Make a polite kill or a closed terminal unwind as Ctrl-C does, removing partial files."""
    numbers = (signal.SIGTERM, signal.SIGHUP)
    previous = {number: signal.getsignal(number) for number in numbers}
    try:
        for number, handler in previous.items():
            if handler is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, signal.default_int_handler)
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _flush() -> None:
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # or Python would try again as it exits, and print that error too
        raise OSError(error.errno, error.strerror, "Standard output") from None


def _cause(error: BaseException) -> str:
    if isinstance(error, typer.Abort) and error.__cause__:  # typer's word for any EOFError
        error = error.__cause__
    is_allocator = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    if isinstance(error, MemoryError) or is_allocator:
        return "The machine has run out of memory."
    if isinstance(error, OSError) and error.strerror:
        # Of a copy's two files, it is the new one that has no room.
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        files = [str(file) for file in (error.filename, error.filename2) if file is not None]
        place = " to ".join(files[-1:] if is_full else files)
        return f"{place}: {error.strerror}." if place else f"{error.strerror}."
    if isinstance(error, ValueError | OSError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "/".join(Path(frame.filename).parts[-2:])
    return f"Unexpected {type(error).__name__} at {place}:{frame.lineno}: {error}"


def _fail(message: str, status: int) -> int:
    with suppress(OSError):  # the terminal may be gone, and the status must still tell
        print("blockq:", *message.split(), file=sys.stderr)
    return status
