"""Rewards for a stream of rows."""

from collections.abc import Iterator

from card_hf.data.columns import Row
from card_hf.data.formats import response_in
from card_hf.data.row_stream import RowStream
from card_hf.data.spool import chunks
from card_hf.errors import error_context
from card_hf.scoring.scorer import BaseScorer, Reward


def score_rows(scorer: BaseScorer, rows: RowStream) -> Iterator[tuple[Row, Reward]]:
    """Each row as it was given, with its reward. Only one chunk of rows is in memory at a time."""
    for chunk in chunks(enumerate(rows.with_originals(), start=1), lambda numbered: len(str(numbered))):
        examples = []
        for number, (_, row) in chunk:
            with error_context(f"row {number}"):
                examples.append(response_in(row, rows))
        if chunk[0][0] == 1:
            scorer.check_columns(dict.fromkeys(name for example in examples for name in example.columns))
        rewards = scorer.score_examples(examples)
        yield from zip((original for _, (original, _) in chunk), rewards, strict=True)
