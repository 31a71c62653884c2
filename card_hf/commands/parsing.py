"""Flags from a dataclass or a YAML file, with errors of one line."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import MISSING, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser

from card_hf.errors import InputError

HELP_GROUPS = {
    "usual flags": """model dataset input surrogate rewrites output_dir keep_architecture tune strength backbone search
        fail_above budget reward_weights host port api_key""",
    "choosing the strength": """max_accuracy_drop min_agreement eval_dataset eval_dataset_split validation_share
        data_seed""",
    "reading the data": """dataset_config dataset_split dataset_revision prompt_column chosen_column rejected_column
        winner_codes
        winner_column response_column rating_column reward_column
        annotator_column group_column rewrite_kind unlabeled max_pairs""",
    "reading the model": "as_chat text_pair label response_guard revision trust_remote_code max_length",
    "training": """learning_rate weight_decay max_steps per_device_train_batch_size gradient_accumulation_steps
        gradient_checkpointing tune_layers use_peft lora_r lora_alpha lora_target_modules save_steps report_to
        vae_learning_rate vae_max_steps vae_per_device_train_batch_size""",
    "hardware": "dtype bf16 use_cpu runtime device_map max_batch_tokens ddp_timeout cache_dir",
    "saving": "overwrite_output_dir push_to_hub hub_model_id hub_private_repo",
}
OTHER_FLAGS = "other flags"


class InListedOrder(argparse.HelpFormatter):
    def add_arguments(self, actions: Iterable[argparse.Action]) -> None:
        order = " ".join(HELP_GROUPS.values()).split()
        super().add_arguments(sorted(actions, key=lambda action: [*order, action.dest].index(action.dest)))


class CommandParser(HfArgumentParser):
    """Its help shows the flags in `HELP_GROUPS`, and leaves out those whose own help is suppressed."""

    @cached_property
    def sections(self) -> dict[str, Any]:
        return {title: self.add_argument_group(title) for title in (*HELP_GROUPS, OTHER_FLAGS)}

    def add_argument(self, *names: str, **settings: Any) -> Any:
        name = names[0].removeprefix("--").removeprefix("no_")
        title = next((title for title, flags in HELP_GROUPS.items() if name in flags.split()), OTHER_FLAGS)
        return self.sections[title].add_argument(*names, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse_flags(command: type, argv: Sequence[str], *, program: str) -> Any:
    style: dict[str, Any] = {"formatter_class": InListedOrder, "allow_abbrev": False}
    config_parser = CommandParser([], add_help=False, **style)
    config_parser.add_argument("--config", type=Path)
    found, flags = config_parser.parse_known_args(argv)
    if found.config is not None:
        flags = [*_flags_in(found.config, overridden_by=flags), *flags]
    required = (flag.name for flag in fields(command) if flag.default is flag.default_factory is MISSING)
    usage = " ".join([program, *(f"--{name} {name.upper()}" for name in required), "[flags]"])
    parser = CommandParser(command, prog=program, usage=usage, description=command.__doc__, **style)
    parser.add_argument("--config", help="Read any of these flags from a YAML file.")
    settings = vars(parser.parse_args(flags))
    del settings["config"]
    return command(**settings)


def _flags_in(path: Path, overridden_by: Sequence[str]) -> Iterator[str]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is no YAML file: {error}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} must map the names of flags to their values.")
    given = {flag[2:].partition("=")[0].replace("-", "_") for flag in overridden_by if flag.startswith("--")}
    for name, value in settings.items():
        if name not in given and value not in (None, []):
            yield from [f"--{name}", *map(str, value)] if isinstance(value, list) else [f"--{name}={value}"]
