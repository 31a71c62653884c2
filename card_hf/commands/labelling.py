"""`--to_label`: the pairs whose careful labels would settle most, in a layout that `--trusted` reads."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState

from card_hf.corpus.corpus import Corpus
from card_hf.data.formats import PICKED
from card_hf.errors import InputError, writing
from card_hf.evaluation.intervals import Array
from card_hf.evaluation.trusted import most_telling
from card_hf.wording import counted

MOST_PAIRS, ENOUGH = 100, 30


def check_to_label(path: Any, output_dir: Any) -> None:
    if path is None:
        return
    if Path(path).suffix != ".jsonl" or Path(path).exists():
        raise InputError(f"to_label must be a new file that ends in .jsonl, so that no labels are lost, not {path}.")
    if output_dir is not None and Path(path).resolve().is_relative_to(Path(output_dir).resolve()):
        raise InputError("to_label quotes the data, so it cannot be inside output_dir, which may be published.")


def write_to_label(path: Any, corpus: Corpus, before: Array, after: Array) -> list[str]:
    """From the rewards of the corpus's texts. Returns a sentence on what to do with the file, if one is wanted."""
    if path is None:
        return []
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
        lines.append(json.dumps(row | {"winner": None, PICKED: True}, ensure_ascii=False) + "\n")
    if PartialState().is_main_process:
        with writing(path := Path(path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(lines)
    return [
        f'{path} has {counted(len(lines), "pair")} to label. From the top, set "winner" to "a", "b" or "tie" in about '
        f"{ENOUGH}, and run this again with it as --trusted."
    ]
