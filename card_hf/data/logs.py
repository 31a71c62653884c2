"""A bounded sample of a run's rollouts, from a log of any length."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from card_hf.data.columns import Row, find_column, number_in, require_column
from card_hf.data.examples import Example
from card_hf.data.formats import Pair, group_of, parse_rows, response_in
from card_hf.data.row_stream import RowStream
from card_hf.data.spool import digest
from card_hf.errors import InputError

STEP_COLUMNS = ("step", "global_step", "global_steps", "iteration")
MOST_ROLLOUTS, MOST_CHARACTERS, MOST_SIBLINGS = 10_000, 2**25, 64
# Without a column of steps, a prompt's rollouts are taken to be within this many rows.
ROWS_FOR_A_STEP = 1024


@dataclass(frozen=True)
class LoggedRollout:
    example: Example
    reward: float
    step: float  # or else its row's number
    row_number: int


@dataclass(frozen=True)
class Log:
    siblings: list[list[LoggedRollout]]  # the rollouts of one prompt in one step, in the order of the steps
    count: int  # of the whole log
    has_steps: bool


def read_log(rows: RowStream, reward_column: str, seed: int) -> Log:
    """A hash decides which prompts of which steps stay, so that their rollouts need not be neighbours."""
    step_column = next(filter(None, (find_column(rows.first, name) for name in STEP_COLUMNS)), None)

    def read(row: Row, number: int) -> LoggedRollout | None:
        reward = row[require_column(row, reward_column)]
        # That is how TRL logs a reward function's None.
        if str(reward).strip().casefold() in ("none", "nan", ""):
            rows.tally["skipped because they have no reward"] += 1
            return None
        step = number if step_column is None else number_in(row, step_column)
        return LoggedRollout(response_in(row, rows), number_in(row, reward_column), step, number)

    kept: dict[int, list[LoggedRollout]] = {}
    keys: list[int] = []
    lowest_key = count = size = characters = 0
    for rollout in filter(None, parse_rows(rows, read)):
        count += 1
        step = rollout.step if step_column else (rollout.row_number - 1) // ROWS_FOR_A_STEP
        key = int.from_bytes(digest(f"{seed} {step} {rollout.example.prompt_text}".encode()))
        if key < lowest_key or len(kept.get(key, ())) == MOST_SIBLINGS:
            continue
        if key not in kept:
            heapq.heappush(keys, key)
        kept.setdefault(key, []).append(rollout)
        size, characters = size + 1, characters + rollout.example.characters
        while (size > MOST_ROLLOUTS or characters > MOST_CHARACTERS) and len(kept) > 1:
            dropped = kept.pop(key := heapq.heappop(keys))
            size, characters = size - len(dropped), characters - sum(each.example.characters for each in dropped)
            lowest_key = key + 1
    if not kept:
        raise InputError(f"no row has a reward in {reward_column!r}.")
    return Log(sorted(kept.values(), key=lambda own: (own[0].step, own[0].row_number)), count, bool(step_column))


def logged_pairs(log: Log, group_column: str | None) -> Sequence[Pair]:
    """The best and the worst rollout of each prompt and step, where their rewards and their texts differ."""
    pairs = []
    for own in log.siblings:
        best, worst = max(own, key=lambda each: each.reward), min(own, key=lambda each: each.reward)
        if best.reward > worst.reward and best.example.response != worst.example.response:
            pairs.append(Pair(best.example, worst.example, 0.0, group_in(best, group_column), best.row_number))
    return pairs


def group_in(rollout: LoggedRollout, group_column: str | None) -> str:
    return group_of(rollout.example.columns, rollout.example, group_column, f"response {rollout.example.response_text}")
