"""Which files of an output folder an export wrote, and so may be replaced by another.

They are listed in a file of their own. A key of config.json would follow the model into every
folder that transformers saves it to.
"""

import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from xxhash import xxh3_64_hexdigest

from vllm_blockq.checkpoint.folder import CONFIG, read_json, write_json
from vllm_blockq.convert.output.ownership import is_plain_entry, other_model_in, require_clear_way
from vllm_blockq.convert.output.publishing import files_in

RECORD = "blockq_export.json"


def record_export(folder: Path) -> None:
    """List a finished export's files, with a checksum that tells if another model came after."""
    record = {"config_checksum": _config_checksum(folder), "files": files_in(folder)}
    write_json(folder / RECORD, record)


def exported_files(out: Path, new: Path | None = None, incoming: Collection[str] = ()) -> set[str]:
    """List the export's files in `out`. Refuse if the `incoming` files would harm others."""
    own = set()
    if (out / RECORD).is_file():
        own = {name for name in (RECORD, *_recorded(out)) if is_plain_entry(out, name)}
    elif name := CONFIG if os.path.lexists(out / CONFIG) else other_model_in(out):
        raise _not_an_export(f"{out} holds a {name} that is not an export's")
    require_clear_way(out, own, incoming)
    return own


def _recorded(out: Path) -> list[str]:
    record = read_json(out / RECORD)
    files = record.get("files")
    if not isinstance(files, list) or not all(map(_is_inside, files)):
        raise _not_an_export(f"{out / RECORD} is no list of files in its folder")
    if not (out / CONFIG).is_file() or record.get("config_checksum") != _config_checksum(out):
        raise _not_an_export(f"{out / CONFIG} has changed since the export")
    return files


def _is_inside(name: object) -> bool:
    if not isinstance(name, str) or "\0" in name:
        return False
    path = PurePosixPath(name)
    return name == path.as_posix() and not path.is_absolute() and ".." not in path.parts


def _config_checksum(folder: Path) -> str:
    return xxh3_64_hexdigest((folder / CONFIG).read_bytes())


def _not_an_export(finding: str) -> ValueError:
    return ValueError(
        f"{finding}. --overwrite replaces only what `blockq export` wrote, so name another folder."
    )
