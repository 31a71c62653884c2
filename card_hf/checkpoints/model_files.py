"""What the files in a model's folder are, by their names."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from transformers import utils

from card_hf.scoring.input_format import FORMAT_FILE

# What was removed from a stock model, and with which settings. Its config has no place for that.
RECORD_FILE = "debias_record.json"
CONFIGS = (utils.CONFIG_NAME, utils.ADAPTER_CONFIG_NAME)
# Each in the order in which its library looks for them.
WEIGHTS = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)
ADAPTER_WEIGHTS = (SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME)
VALUE_HEAD = ("value_head.safetensors", "value_head.bin")

TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "spm.model", "sentencepiece*.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*"),
)
PROCESSORS = ("*processor_config.json", "generation_config.json")
SENTENCE_TRANSFORMERS = ("config_sentence_transformers.json", "sentence_bert_config.json", "modules.json")
SHARDS = ("model*-of-*.safetensors", "pytorch_model-*-of-*.bin")
# Left behind by a replaced model, any of these could be loaded with the new one.
MODEL_FILES: tuple[str, ...] = (*CONFIGS, *WEIGHTS, *SHARDS, *ADAPTER_WEIGHTS, *VALUE_HEAD, *TOKENIZER, *PROCESSORS)
MODEL_FILES += (*SENTENCE_TRANSFORMERS, FORMAT_FILE, RECORD_FILE)

ANY_WEIGHTS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.tflite"),
    *("*.onnx", "*.onnx?data", "*.index.json", "onnx/*", "openvino/*", "openvino_model*", "coreml/*", "original/*"),
)
CARDS = ("README.md", "report.json", "report.html")
TRAINING_STATE = (
    *("checkpoint-*/*", "*/checkpoint-*/*", "global_step*/*", "runs/*", "wandb/*", "*events.out.tfevents.*"),
    *("trainer_state.json", "trainer_log.jsonl", "*_results.json", "training_*.png", "latest", "zero_to_fp32.py"),
)
# These describe the source's weights, so they do not hold for changed ones.
LEFT_BEHIND = (*ANY_WEIGHTS, *CARDS, *TRAINING_STATE, ".*", "*/.*", "*.pyc")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def shards_of(entry: Path) -> list[Path]:
    """The files that an index names, or else the one file."""
    if entry.suffix != ".json":
        return [entry]
    names = json.loads(entry.read_text(encoding="utf-8"))["weight_map"].values()
    return [entry.with_name(Path(name).name) for name in sorted(set(names))]


def write_record(folder: Path, settings: Mapping[str, Any]) -> None:
    (folder / RECORD_FILE).write_text(json.dumps({"settings": settings}, indent=2), encoding="utf-8")


def holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in CONFIGS)


def remove_model(folder: Path) -> None:
    """Delete the files of the model in `folder`, if there is one, and no others."""
    if not holds_model(folder):
        return
    paths = [path for pattern in MODEL_FILES for path in folder.glob(pattern)]
    for index in [path for path in paths if path.name.endswith(".index.json")]:
        # An index that is damaged must not keep its model from being replaced.
        with suppress(ValueError, KeyError):
            paths += shards_of(index)
    for path in paths:
        path.unlink(missing_ok=True)
    with suppress(OSError):
        (folder / "additional_chat_templates").rmdir()
