"""Putting a checkpoint in its folder, so that a kill at any moment leaves it or the old one.

The folder itself is never renamed: it may be a mount point, or hold the user's files. So no one
rename can move several files, but it can redirect several links:

1. The old files get a second name in `kept`, and the link `current` points there.
2. Each name, old or new, becomes a link through `current`.
3. One rename points `current` to `new`.
4. Each link is replaced by its file, or removed if it has none.

With no old checkpoint there is no need of links. The files move up, and `config.json`, without
which no host sees a model, moves last.

`settle` is step 4, and takes back the moves of a checkpoint that has not got its config. It can be
run after any step, and again after any step of its own.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from vllm_blockq.checkpoint.folder import CONFIG

PARTIAL = ".blockq-partial"
GENAI_CONFIG = "genai_config.json"  # by which onnxruntime-genai sees a model


class Publisher:
    """Whoever calls its methods holds the folder's lock."""

    def __init__(self, out: Path) -> None:
        self._out, self._partial = out, out / PARTIAL
        self.new, self._kept = self._partial / "new", self._partial / "kept"
        self._current = self._partial / "current"
        self._moves = self._partial / "moves.json"
        self._draft = self._partial / "draft"  # whatever is about to be renamed into place

    def require_links(self) -> None:
        """Find out before the work whether the old checkpoint can be replaced."""
        try:
            os.link(self._out / CONFIG, self._draft, follow_symlinks=False)
            self._draft.unlink()
            self._draft.symlink_to(CONFIG)
            self._draft.unlink()
        except OSError as error:
            raise ValueError(
                f"Replacing the checkpoint in {self._out} safely takes hard and symbolic links, "
                f"and making one failed: {error.strerror}. Name another folder."
            ) from None

    def publish(self, old: Collection[str]) -> None:
        """Put the new files in the place of the `old` ones."""
        names = files_in(self.new)
        _sync(self.new / name for name in names)  # a full disk may only show now
        _sync_folders(self.new, names)
        if old:
            self._switch(old, {*old, *names})
        else:
            self._move_up(names)
        self.settle()

    def settle(self) -> None:
        """Leave plain files in the folder, and nothing of ours in the hidden one."""
        if self._current.is_symlink():
            self._replace_links()
            self._current.unlink()
        if self._moves.exists():
            if (self.new / CONFIG).exists():
                self._take_back()
            self._moves.unlink()
        self._draft.unlink(missing_ok=True)
        for folder in filter(Path.exists, (self.new, self._kept)):
            shutil.rmtree(folder)

    def _switch(self, old: Collection[str], names: Collection[str]) -> None:
        for name in old:
            file, second = self._out / name, self._kept / name
            second.parent.mkdir(parents=True, exist_ok=True)
            if file.is_symlink():  # a relative one would lead elsewhere from there
                second.symlink_to(os.path.realpath(file))
            else:
                os.link(file, second)
        _sync_folders(self._kept, old)
        self._link(self._current, self._kept.name)
        _sync([self._partial, self._out])
        for name in sorted(names):
            self._link(self._out / name, _through_current(name))
        _sync_folders(self._out, names)
        self._link(self._current, self.new.name)

    def _link(self, path: Path, target: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._draft.symlink_to(target)
        self._draft.replace(path)

    def _replace_links(self) -> None:
        _sync([self._partial])  # no file may move before the choice is on the disk
        names = {*files_in(self._kept), *files_in(self.new)}
        for name in sorted(names):
            link, file = self._out / name, self._current / name
            if not link.is_symlink() or os.readlink(link) != _through_current(name):
                continue
            if os.path.lexists(file):
                file.replace(link)
            else:
                link.unlink()
        self._prune(names)

    def _move_up(self, names: Collection[str]) -> None:
        self._draft.write_text(json.dumps({name: _stamp(self.new / name) for name in names}))
        _sync([self._draft])
        self._draft.replace(self._moves)
        _sync([self._partial])
        for name in sorted(set(names) - {CONFIG}, key=lambda name: (name == GENAI_CONFIG, name)):
            (self._out / name).parent.mkdir(parents=True, exist_ok=True)
            (self.new / name).replace(self._out / name)
        _sync_folders(self._out, names)
        (self.new / CONFIG).replace(self._out / CONFIG)
        _sync([self._out, self._out.parent])

    def _take_back(self) -> None:
        """Take back what was moved, but no file that has changed since: that is someone else's."""
        stamps = json.loads(self._moves.read_text())
        for name, stamp in stamps.items():
            if (file := self._out / name).is_file() and _stamp(file) == stamp:
                file.unlink()
        self._prune(stamps)

    def _prune(self, names: Collection[str]) -> None:
        for folder in sorted(_folders_of(names) - {Path()}, reverse=True):
            with suppress(OSError):  # unless it is empty
                (self._out / folder).rmdir()
        _sync_folders(self._out, names)


def files_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(file.relative_to(folder).as_posix() for file in files)


def _through_current(name: str) -> str:
    return "../" * name.count("/") + f"{PARTIAL}/current/{name}"


def _stamp(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


def _folders_of(names: Iterable[str]) -> set[Path]:
    return {folder for name in names for folder in Path(name).parents}


def _sync_folders(root: Path, names: Iterable[str]) -> None:
    _sync(root / folder for folder in _folders_of(names))


def _sync(paths: Iterable[Path]) -> None:
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            if path.is_file():  # a folder may be gone, and not every file system syncs one
                raise
