"""The flags of the commands whose steps.py has no `run` yet."""

import copy
import importlib
from dataclasses import asdict, fields, make_dataclass
from pathlib import Path
from typing import Any

from card_hf.errors import BAD_INPUT, GATE_FAILED
from card_hf.flags import note, option


def not_moved(command: str) -> Any:
    steps = Path(__file__).with_name(command) / "steps.py"
    if steps.exists() and "\ndef run(" in steps.read_text():
        return None
    named, some = (str, option(None, "", required=True)), (list[str], option([], ""))
    free = (str | None, option(None, ""))
    data = {"dataset": named, "output_dir": named, "surrogate": some, "rewrites": free}
    fitting = data | {"unlabeled": free, "eval_dataset": free}
    own = {
        "train": fitting,
        "debias": fitting | {"model": named},
        "audit": data | {"model": some, "fail_above": (float | None, option(None, ""))},
        "serve": {"model": named},
        "demo": {"output_dir": (str, option("card-demo", "")), "seed": (int, option(42, ""))}
        | dict.fromkeys(["use_cpu", "overwrite_output_dir"], (bool, option(False, ""))),
    }[command]
    if command != "demo":
        module = importlib.import_module(f"card_hf.commands.{command}.settings")
        refused = getattr(module, "NOT_FOR_DEBIAS", ())
        options = getattr(module, f"{command.capitalize()}Options")
        own = {flag.name: (flag.type, flag) for flag in fields(options) if flag.name not in refused} | own
    return make_dataclass("Command", [(name, kind, copy.copy(flag)) for name, (kind, flag) in own.items()])


def run(command: str, options: Any) -> int:
    settings = asdict(options)
    threshold = settings.pop("fail_above", None)
    result = getattr(importlib.import_module("card_hf"), command)(**settings)
    if result is not None and importlib.import_module("accelerate").PartialState().is_main_process:
        print(result.summary if command in ("train", "debias") else result)
    if threshold is None:
        return 0
    gate = result.gate(threshold)
    note(f"card-hf: {gate}")
    return 0 if gate.passed else GATE_FAILED if gate.failures else BAD_INPUT
