"""`--to_label`: the pairs whose careful labels would settle most, in a layout that `--trusted` reads."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState

from card_hf.corpus.corpus import Corpus
from card_hf.data.formats import PICKED
from card_hf.data.layouts import WINNERS
from card_hf.data.prompts import HISTORIES, SUPPLEMENTS, SYSTEMS
from card_hf.data.rows import folded
from card_hf.errors import InputError, writing
from card_hf.evaluation.intervals import Array
from card_hf.evaluation.trusted import most_telling
from card_hf.wording import counted, wrapped

MOST_PAIRS, ENOUGH = 100, 30
# Under its own name, such a column would be read as the winner, or be added to the prompt a second time.
MEANINGFUL = (*WINNERS, *SUPPLEMENTS, *SYSTEMS, *HISTORIES)


def check_to_label(path: Any, output_dir: Any) -> None:
    if path is None:
        return
    if Path(path).suffix != ".jsonl" or Path(path).exists():
        raise InputError(f"to_label must be a new file that ends in .jsonl, so that no labels are lost, not {path}.")
    if output_dir is not None and Path(path).resolve().is_relative_to(Path(output_dir).resolve()):
        raise InputError("to_label quotes the data, so it cannot be inside output_dir, which may be published.")


def write_to_label(path: Any, corpus: Corpus, rewards: Sequence[Array], columns: Sequence[str] = ()) -> list[str]:
    """From the corpus's `rewards`, of the baseline first and the result last. Returns lines on what to do next.

    `columns` are those that the reward will need to score these pairs again.
    """
    if path is None:
        return []
    before, after = rewards[0], rewards[-1]
    sides = np.stack([corpus.pairs.chosen.numpy(), corpus.pairs.rejected.numpy()], axis=1)
    sides, prompts = np.unique(np.sort(sides, axis=1), axis=0), corpus.prompts.numpy()
    sides = sides[(prompts[sides[:, 0]] == prompts[sides[:, 1]]) & np.isfinite((before + after)[sides]).all(1)]
    if not len(sides):
        return ["Warning: to_label was not written, as no prompt has two responses."]
    values = np.column_stack([before, after, *corpus.weighed(with_length=True).values()])
    leads, gaps = np.split(values[sides[:, 0]] - values[sides[:, 1]], [2], axis=1)
    paid_before, paid_now = (gaps @ np.linalg.lstsq(gaps, leads)[0]).T
    removed, rng, lines = leads[:, 1] - paid_now, random.Random(0), []
    for pair in sides[most_telling(removed + paid_before, removed)[:MOST_PAIRS]].tolist():
        # In a random order, so that the cheap label cannot sway anyone.
        first, second = (corpus.examples[side] for side in rng.sample(pair, 2))
        row = {"prompt": first.prompt, "response_a": first.response, "response_b": second.response}
        for name in (name for name in columns if name in first.columns or name in second.columns):
            a, b = first.columns.get(name), second.columns.get(name)
            row |= {name: a} if a == b and folded(name) not in MEANINGFUL else {f"{name}_a": a, f"{name}_b": b}
        lines.append(json.dumps(row | {"winner": None, PICKED: True}, ensure_ascii=False, default=str) + "\n")
    if PartialState().is_main_process:
        with writing(path := Path(path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(lines)
    return wrapped(
        f'{path} has {counted(len(lines), "pair")} to label. From the top, set "winner" to "a", "b" or "tie" in about '
        f"{ENOUGH}, and run this again with it as --trusted."
    )
