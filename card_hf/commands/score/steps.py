"""Rewards for a stream of rows."""

import json
from collections.abc import Iterator

from tqdm.auto import tqdm

from card_hf.commands.score.settings import ScoreOptions
from card_hf.data.files import load_rows
from card_hf.data.formats import response_in
from card_hf.data.rows import Row, RowStream
from card_hf.data.spool import chunks
from card_hf.flags import note
from card_hf.scoring.loading import load_scorer, name_of
from card_hf.scoring.scorer import BaseScorer, Reward
from card_hf.wording import counted


def run(options: ScoreOptions) -> int:
    rows = load_rows(options.input, columns=options.columns, part=options.dataset_part)
    scorer = load_scorer(options.model, **options.source_arguments)
    note(f"{name_of(options.model)} reads {scorer.describe()}.")
    count = 0
    for row, reward in tqdm(score_rows(scorer, rows), desc="Scoring", unit="row", delay=2):
        print(json.dumps({**row, "reward": reward}, default=str))
        count += 1
    note(", ".join([f"{counted(count, 'row')} scored", *scorer.notes()]) + ".", rows.layout, *rows.notes())
    return 0


def score_rows(scorer: BaseScorer, rows: RowStream) -> Iterator[tuple[Row, Reward]]:
    """Each row as it was given, with its reward. Only one chunk of rows is in memory at a time."""
    read = rows.parsed(lambda row, _: (rows.original, response_in(row, rows)))
    for number, chunk in enumerate(chunks(read, lambda each: len(str(each)))):
        originals, examples = zip(*chunk, strict=True)
        if number == 0:
            scorer.check_columns(dict.fromkeys(name for example in examples for name in example.columns))
        yield from zip(originals, scorer.score_examples(examples), strict=True)
