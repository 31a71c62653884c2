"""The pairs that an audit edits: from preference rows, single responses, an RM-Bench file or a run's log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from card_hf.commands.audit.settings import AuditOptions
from card_hf.data.files import EVALUATION_SPLITS, TRAINING_SPLITS, DataSource, load_rows
from card_hf.data.formats import RATING_COLUMN, Pair, holds_responses, read_pairs
from card_hf.data.logs import Log, group_in, logged_pairs, read_log
from card_hf.data.preferences import Preferences
from card_hf.data.ratings import Rating, pair_ratings, read_ratings
from card_hf.data.rm_bench import is_rm_bench, style_pairs
from card_hf.data.splits import sample_pairs
from card_hf.errors import InputError
from card_hf.evaluation.intervals import FEWEST_GROUPS

MOST_PAIRS_FROM_A_LOG = 500


@dataclass(frozen=True)
class AuditData:
    preferences: Preferences  # all are validation pairs
    log: Log | None
    is_rm_bench: bool

    def with_at_most(self, pairs: int | None, seed: int) -> "AuditData":
        sample = sample_pairs(self.preferences.validation, pairs, seed)
        return replace(self, preferences=replace(self.preferences, validation=sample))


def read_audit_data(dataset: DataSource, options: AuditOptions, reserved: Sequence[str]) -> AuditData:
    """Single responses without ratings are paired in no order. RM-Bench counts a tie as wrong, so it keeps them."""
    reserved = [*reserved, *filter(None, [options.reward_column])]
    rows = load_rows(dataset, EVALUATION_SPLITS + TRAINING_SPLITS, options.columns, options.dataset_part, reserved)
    styled, log, most = is_rm_bench(rows), None, options.max_pairs
    rows = style_pairs(rows) if styled else rows
    if options.reward_column is not None:
        if not holds_responses(rows):
            raise InputError("reward_column needs one response in each row. Name its column with response_column.")
        log, most = read_log(rows, options.reward_column, options.seed), most or MOST_PAIRS_FROM_A_LOG
        pairs, has_labels = _pairs_in(log, options)
    elif has_labels := RATING_COLUMN in rows.first or not holds_responses(rows):
        pairs = read_pairs(rows, options.group_column, keep_all=styled, winner_codes=options.winner_codes)
    else:
        pairs = pair_ratings(read_ratings(rows, None, options.group_column), options.seed)
    data = Preferences((), pairs, notes=rows.notes(), has_labels=has_labels, layout=str(rows.layout))
    data = replace(data, has_group_column=options.group_column is not None)
    return AuditData(data, log, styled).with_at_most(most, options.seed)


def _pairs_in(log: Log, options: AuditOptions) -> tuple[Sequence[Pair], bool]:
    """With whether the logged rewards order them. They cannot where few prompts have rollouts that differ in it."""
    rollouts = [rollout for own in log.siblings for rollout in own]
    pairs = logged_pairs(log, options.group_column)
    if len({pair.group for pair in pairs}) >= FEWEST_GROUPS:
        return pairs, True
    ratings = [
        Rating(each.example, each.row_number, "", group_in(each, options.group_column), each.row_number)
        for each in rollouts
    ]
    if len(ratings) < 2:
        raise InputError("it has only one rollout with a reward.")
    return pair_ratings(ratings, options.seed), False
