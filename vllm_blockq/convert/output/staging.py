"""An output folder: whether it may be written, and a hidden folder in it to write to meanwhile."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from vllm_blockq.convert.output.listing import require_target
from vllm_blockq.convert.output.ownership import replaceable
from vllm_blockq.convert.output.publishing import PARTIAL, Publisher, files_in


class Owner(Protocol):
    """Lists the files in `out` that a command may replace, as `replaceable` does for `quantize`."""

    def __call__(
        self, out: Path, new: Path | None = None, incoming: Collection[str] = ()
    ) -> set[str]: ...


def output_folder(out: str | Path) -> Path:
    if out == "":  # as from a variable that is not set, and `Path` would make it "."
        raise ValueError("OUT_DIR is an empty string. Name a folder for the checkpoint.")
    # Past a link or a folder that is yet to be made, programs disagree on where ".." leads.
    return Path(os.path.realpath(out) if ".." in Path(out).parts else out)


def require_free(out: Path, overwrite: bool, owner: Owner = replaceable) -> None:
    for folder in (out, *out.parents):
        require_target(folder)
    if not out.exists():
        return
    if not out.is_dir():
        raise ValueError(f"{out} is a file. Name a folder for the checkpoint.")
    if (out / PARTIAL).exists():
        with _locked(out):
            pass  # which settles what a killed run left
    _require_room(out, overwrite, owner)


def require_apart(out: Path, source: Path, files: Iterable[Path] = ()) -> None:
    """Refuse an output that overlaps the source, or the files that it links to."""
    real_out, real_source, *real_files = (  # `resolve` would raise on a loop
        Path(os.path.realpath(path)) for path in (out, source, *source.iterdir(), *files)
    )
    if real_out.is_relative_to(real_source) or any(
        path.is_relative_to(real_out) for path in (real_source, *real_files)
    ):
        raise ValueError(
            f"{out} is, holds or lies inside the source {source}. Name a folder apart from it."
        )


@contextmanager
def staged(
    out: Path, overwrite: bool, furnish: Callable[[Path], None], owner: Owner = replaceable
) -> Iterator[Path]:
    """Yield a folder whose files replace the checkpoint in `out` if the block ends well.

    `furnish` first puts all but the weights and the config in it.
    """
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    try:
        with _locked(out) as publisher:
            _require_room(out, overwrite, owner)
            new = publisher.new
            new.mkdir()
            furnish(new)
            if owner(out, new, files_in(new)):
                publisher.require_links()
            yield new
            # Again, as hours may have passed.
            old = owner(out, new, files_in(new))
            if old and not overwrite:
                raise ValueError(f"Another checkpoint has been put in {out} meanwhile.")
            publisher.publish(old)
    finally:
        for folder in created:
            with suppress(OSError):  # unless it is empty
                folder.rmdir()


def _require_room(out: Path, overwrite: bool, owner: Owner) -> None:
    # A volume's root has this folder from the start.
    if not overwrite and set(os.listdir(out)) - {PARTIAL, "lost+found"}:
        try:
            owner(out)
        except ValueError:
            raise ValueError(f"{out} is not empty. Name another folder.") from None
        raise ValueError(f"{out} is not empty. Name another folder, or pass --overwrite.")
    owner(out)


@contextmanager
def _locked(out: Path) -> Iterator[Publisher]:
    partial = out / PARTIAL
    _require_nothing_aside(partial / "old")
    partial.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(partial / "lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another blockq is writing to {out}.") from None
    with lock:
        publisher = Publisher(out)
        try:
            publisher.settle()
            yield publisher
        finally:
            publisher.settle()
            (partial / "lock").unlink()
            for folder in (partial / "old", partial):
                with suppress(OSError):  # unless it is empty
                    folder.rmdir()


def _require_nothing_aside(aside: Path) -> None:
    """Refuse a folder where version 1's writer left old files aside, with no record of them."""
    if aside.is_dir() and any(aside.iterdir()):
        raise ValueError(
            f"{aside} holds, under numbers, the files that an earlier blockq was replacing when it "
            "was killed. They may be the only copy. Move or delete that folder, and run again."
        )
