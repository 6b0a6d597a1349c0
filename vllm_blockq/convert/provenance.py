"""The origin that a conversion records."""

import os
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from vllm_blockq.checkpoint.fingerprint import fingerprint_of
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.origin import COMMIT, HUB_NAME, CalibrationRecord, Origin
from vllm_blockq.convert.source import Source

_IN_HUB_CACHE = re.compile(rf".*/models--(?P<name>[^/]+)/snapshots/(?P<commit>{COMMIT})")


def origin_of(source: Source, calibration: CalibrationRecord | None) -> Origin:
    folder = source.folders[0]
    name, revision = _place_on_hub(folder)
    return Origin(
        source=name,
        revision=revision,
        blockq_version=_version(),
        # Another tool's integers say nothing of the float weights that `eval` would be given.
        fingerprint=fingerprint_of(folder) if source.is_original else None,
        calibration=calibration,
    )


def _place_on_hub(folder: Folder) -> tuple[str | None, str | None]:
    name, commit = "", ""
    if folder.path != Path(folder.name):  # so it was downloaded, into a folder named for its commit
        name, commit = folder.name, folder.path.name
    elif cached := _IN_HUB_CACHE.fullmatch(os.path.realpath(folder.path)):
        name, commit = cached["name"].replace("--", "/"), cached["commit"]
    if not re.fullmatch(HUB_NAME, name, re.ASCII):
        return None, None
    return name, commit if re.fullmatch(COMMIT, commit) else None


def _version() -> str | None:
    try:
        return version("vllm-blockq")
    except PackageNotFoundError:  # run from a source tree
        return None
