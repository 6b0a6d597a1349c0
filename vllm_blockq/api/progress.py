"""The progress bar of a command that reads a model's bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import DownloadColumn, Progress


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    progress = Progress(
        *Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)
    )
    task = progress.add_task(description, total=None)

    def advance(done: int, total: int) -> None:
        progress.update(task, completed=done, total=total)
        progress.start()  # not sooner, since a download has bars of its own

    try:
        yield advance
    finally:
        progress.live.transient = not progress.finished  # an error stands alone
        progress.live.stop()
    if not progress.console.is_terminal:
        progress.console.line()  # in a log, rich leaves the bar's line open
