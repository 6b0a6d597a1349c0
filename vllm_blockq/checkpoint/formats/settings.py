"""Finding a checkpoint's `quantization_config`, and checking its values. A null is absent."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from reprlib import repr as brief
from typing import Any

from vllm_blockq.checkpoint.folder import Folder, read_json
from vllm_blockq.modules import LANGUAGE_CONFIGS

Settings = Mapping[str, Any]

WHOLE_ROW = -1  # as a group size
_LARGEST_GROUP = 2**31 - 1
LAYOUT_KEYS = ("checkpoint_format", "format")
_SETTINGS_KEYS = ("quantization_config", "compression_config")
# AutoGPTQ and AutoAWQ keep their settings beside config.json, at first instead of in it.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
MODELOPT_FILE = "hf_quant_config.json"
# What decides how the tensors are read. The layout is for the format to judge.
_DECISIVE = (
    *("bits", "w_bit", "group_size", "q_group_size", "sym", "zero_point", "version"),
    *("desc_act", "static_groups", "dynamic", "is_marlin_format", "rotation", "adapter"),
)


def settings_in(folder: Folder) -> Any:
    """Find the settings of config.json, with what a side file adds. None is a float model."""
    settings, beside = settings_of(folder.config), None
    if has_codes(folder.headers):
        path = folder.fetch(list(_SIDE_FILES))
        beside = read_side_file(lambda f: read_json(path / f) if (path / f).is_file() else None)
    if settings is None:
        return beside or _of_early_modelopt(folder)
    if not beside or method_of(beside) != method_of(settings):
        return settings
    with carrying_over(folder.name):
        return _joined(settings, beside)


def _of_early_modelopt(folder: Folder) -> Settings | None:
    if not any(tensor.endswith("weight_scale") for tensor in folder.headers):
        return None
    path = folder.fetch([MODELOPT_FILE]) / MODELOPT_FILE
    return {"quant_method": "modelopt", **read_json(path)} if path.is_file() else None


def settings_of(config: Mapping[str, Any]) -> Any:
    """Take a config's `quantization_config`, from wherever vLLM would take it, or None."""
    sections = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
    found = (section.get(key) for key in _SETTINGS_KEYS for section in sections)
    return next((settings for settings in found if settings is not None), None)


def float_config(config: Mapping[str, Any], tie: bool | None) -> dict[str, Any]:
    """Strip a tool's settings from a config, and set the tie unless it is None."""
    plain = {key: value for key, value in config.items() if key not in _SETTINGS_KEYS}
    for key in LANGUAGE_CONFIGS:
        if isinstance(plain.get(key), Mapping):
            plain[key] = float_config(plain[key], tie)
    return plain if tie is None else plain | {"tie_word_embeddings": tie}


def method_of(settings: Any) -> str:
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    name = str(method or "").lower().replace("compressed_tensors", "compressed-tensors")
    # vLLM adds the kind of weights to one name, and the family to another.
    return "modelopt" if name.startswith("modelopt") else name.removeprefix("gpt_oss_")


@contextmanager
def carrying_over(subject: str) -> Iterator[None]:
    """Complete the message of a `ValueError` that holds only a cause."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"blockq cannot carry over {subject} exactly: {error}.") from None


def read_side_file(read: Callable[[str], Settings | None]) -> dict[str, Any] | None:
    """Find a side file's settings. `read` gives a file's content, or None if it is absent."""
    for file, method in _SIDE_FILES.items():
        if (settings := read(file)) is not None:
            return {"quant_method": method, **settings}
    return None


def has_codes(tensors: Iterable[str]) -> bool:
    """Tell whether a side file counts: a model that was turned back into floats may keep one."""
    return any(tensor.endswith(".qweight") for tensor in tensors)


def _joined(settings: Settings, beside: dict[str, Any]) -> Settings:
    """Merge two settings that must agree: vLLM goes by config.json, and GPTQModel by the file."""
    both = beside | {key: value for key, value in settings.items() if value is not None}
    for key in _DECISIVE:
        if beside.get(key) is not None and _folded(beside[key]) != _folded(both[key]):
            raise ValueError(
                f"its {key} is {brief(both[key])} in config.json, and {brief(beside[key])} in the "
                f"{' or '.join(_SIDE_FILES)} beside it"
            )
    layouts = {
        str(each[k]).lower() for each in (settings, beside) for k in LAYOUT_KEYS if each.get(k)
    }
    if len(layouts) > len(LAYOUT_KEYS):
        raise ValueError(f"its settings name the layouts {', '.join(sorted(layouts))}")
    return both | dict(zip(LAYOUT_KEYS, sorted(layouts), strict=True)) if len(layouts) > 1 else both


def _folded(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def stated(settings: Settings, *keys: str) -> Any:
    """Get a setting that the tools know under several keys, or None."""
    given = [key for key in keys if settings.get(key) is not None]
    for key in given[1:]:
        if settings[key] != settings[given[0]]:
            raise ValueError(
                f"its {given[0]} is {brief(settings[given[0]])}, and its {key} is "
                f"{brief(settings[key])}"
            )
    return settings[given[0]] if given else None


def flag(settings: Settings, key: str) -> bool | None:
    if (value := settings.get(key)) is None:
        return None
    if value not in (True, False):
        raise ValueError(f"its {key} is {brief(value)}, and must be true or false")
    return bool(value)


def whole_number(key: str, value: Any, least: int) -> int:
    if type(value) is not int or not least <= value <= _LARGEST_GROUP:
        raise ValueError(
            f"its {key} is {brief(value)}, and must be a whole number from {least} to "
            f"{_LARGEST_GROUP:,}"
        )
    return value


def group_size(settings: Settings, *keys: str) -> int | None:
    size = stated(settings, *keys)
    if size is not None and whole_number("group_size", size, WHOLE_ROW) == 0:
        raise ValueError(f"its group_size is 0, and must be positive, or {WHOLE_ROW} for a row")
    return size


def section(settings: Settings, key: str) -> dict[str, Any]:
    """Get an object, less its nulls."""
    value = settings.get(key) or {}
    if not isinstance(value, Mapping):
        raise ValueError(f"its {key} is {brief(value)}, and must be an object")
    return {name: each for name, each in value.items() if each is not None}


def require_layout(settings: Settings, keys: Collection[str], *known: str) -> None:
    """Refuse an unknown layout under any of `keys`: the tools have moved it from key to key."""
    for key in keys:
        if settings.get(key) and str(settings[key]).lower() not in known:
            raise ValueError(
                f"its {key} is {brief(settings[key])}, a layout that blockq does not read; "
                f"it reads {' and '.join(known)}"
            )


def refuse_features(settings: Settings, **features: str) -> None:
    for key, feature in features.items():
        if settings.get(key):
            raise ValueError(f"it has {feature} ({key})")
