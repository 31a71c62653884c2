"""Which files make up a model. Only these are copied, pushed or replaced, as a folder may hold anything beside them."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from transformers import utils
from transformers.dynamic_module_utils import get_relative_import_files

from card_hf.reporting.published import public_record

# A stock model's config has no place for how it reads a text, or for what was removed from it.
FORMAT_FILE, RECORD_FILE = "reward_format.json", "debias_record.json"
CONFIGS = (utils.CONFIG_NAME, utils.ADAPTER_CONFIG_NAME)
# Each in the order in which its library looks for them.
WEIGHTS = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)
ADAPTER_WEIGHTS = (SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME)
VALUE_HEAD = ("value_head.safetensors", "value_head.bin")
SHARDS = ("model-*-of-*.safetensors", "model.safetensors-*-of-*.safetensors", "pytorch_model-*-of-*.bin")

TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER = (
    *(TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "spm.model", "sentencepiece*.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
SETTINGS = (*PROCESSORS, "generation_config.json")
SENTENCE_TRANSFORMERS = ("config_sentence_transformers.json", "sentence_bert_config.json", "modules.json")
LICENCES = tuple(
    name + ending
    for name in ("LICENSE", "LICENCE", "license", "LICENSE-MODEL", "COPYING", "NOTICE", "Notice", "USE_POLICY")
    for ending in ("", ".txt", ".md")
)
# The files that can name a model's own code, or the folder that it was loaded from.
NAMING = (utils.CONFIG_NAME, TOKENIZER_CONFIG, *PROCESSORS)


def replaced_by(new_files: Iterable[str]) -> list[str]:
    """Patterns for the files of an older model. Its tokenizer stays for a model that comes without one."""
    weights = [*WEIGHTS, *SHARDS, *ADAPTER_WEIGHTS, *VALUE_HEAD]
    others = [*SETTINGS, *SENTENCE_TRANSFORMERS, FORMAT_FILE, RECORD_FILE, "training_args.bin"]
    return [*CONFIGS, *weights, *others, *(TOKENIZER if TOKENIZER_CONFIG in new_files else ())]


def files_in(folder: Path, patterns: Iterable[str] = ("**/*",)) -> dict[str, Path]:
    """By their paths within the folder."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def code_files(folder: Path) -> dict[str, Path]:
    """The Python files that an `auto_map` names, and those that they import."""
    needed: set[Path] = set()
    for config in files_in(folder, NAMING).values():
        # A damaged config names none, and must not keep its model from being replaced.
        with suppress(ValueError):
            mapped = read_json(config).get("auto_map") or {}
            for classes in mapped.values() if isinstance(mapped, dict) else [mapped]:
                names = filter(None, classes if isinstance(classes, list) else [classes])
                needed |= {folder / f"{name.rpartition('.')[0]}.py" for name in names}
    for module in list(needed):
        with suppress(FileNotFoundError):
            needed |= set(map(Path, get_relative_import_files(module)))
    return {name: path for name, path in files_in(folder, ["*.py"]).items() if path in needed}


def shards_of(entry: Path) -> list[Path]:
    """The files that an index names, or else the one file."""
    if entry.suffix != ".json":
        return [entry]
    return [entry.with_name(Path(name).name) for name in sorted(set(read_json(entry)["weight_map"].values()))]


def write_record(folder: Path, settings: Mapping[str, Any]) -> None:
    write_json(folder / RECORD_FILE, public_record({"settings": settings}))


def holds_model(folder: Path) -> bool:
    return bool(files_in(folder, CONFIGS))
