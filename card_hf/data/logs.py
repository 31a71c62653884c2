"""A bounded sample of a run's rollouts, from a log of any length."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from card_hf.data.examples import Example
from card_hf.data.formats import Pair, group_of, response_in
from card_hf.data.ratings import Rating, pair_ratings
from card_hf.data.rows import Row, RowStream, find_columns, require_column
from card_hf.data.spool import digest
from card_hf.errors import InputError

STEP_COLUMNS = ("step", "global_step", "global_steps", "iteration")
MOST_ROLLOUTS, MOST_CHARACTERS, MOST_SIBLINGS = 10_000, 2**25, 64
# Without a column of steps, a prompt's rollouts are taken to be within this many rows.
ROWS_FOR_A_STEP = 1024
# Fewer are too few for an interval.
FEWEST_RANKED_GROUPS = 5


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


class _Sample:
    """The rollouts under the highest keys, as many as the limits allow. With keys that are hashes, that is random."""

    def __init__(self) -> None:
        self.kept: dict[int, list[LoggedRollout]] = {}
        self._keys: list[int] = []
        self._lowest_key = self.size = self._characters = 0

    def takes(self, key: int) -> bool:
        return key >= self._lowest_key and len(self.kept.get(key, ())) < MOST_SIBLINGS

    def add(self, key: int, rollout: LoggedRollout) -> None:
        if key not in self.kept:
            heapq.heappush(self._keys, key)
        self.kept.setdefault(key, []).append(rollout)
        self.size, self._characters = self.size + 1, self._characters + rollout.example.characters
        while (self.size > MOST_ROLLOUTS or self._characters > MOST_CHARACTERS) and len(self.kept) > 1:
            dropped = self.kept.pop(key := heapq.heappop(self._keys))
            self._lowest_key, self.size = key + 1, self.size - len(dropped)
            self._characters -= sum(each.example.characters for each in dropped)


def read_log(rows: RowStream, reward_column: str, seed: int) -> Log:
    """A hash decides which prompts of which steps stay, so that their rollouts need not be neighbours."""
    step_column = next(iter(find_columns(rows.first, *STEP_COLUMNS)), None)
    sample = _Sample()

    def read(row: Row, number: int) -> bool:
        # That is how TRL logs a reward function's None.
        if str(row[require_column(row, reward_column)]).strip().casefold() in ("none", "nan", ""):
            return False
        reward = rows.number_in(row, reward_column)
        step = number if step_column is None else rows.number_in(row, step_column)
        # Finding a prompt takes most of a row's time, so the usual columns spare that for rows outside the sample.
        prompt = row.get("prompt") or row.get("input") or response_in(row, rows).prompt_text
        batch = step if step_column else (number - 1) // ROWS_FOR_A_STEP
        if sample.takes(key := int.from_bytes(digest(ascii((seed, batch, prompt)).encode()))):
            sample.add(key, LoggedRollout(response_in(row, rows), reward, step, number))
        return True

    has_reward = Counter(rows.parsed(read))
    if not has_reward[True]:
        raise InputError(f"no row has a reward in {reward_column!r}.")
    # Only some rows were read in full, so what that tallied is no count of the log.
    rows.tally = +Counter({"skipped because they have no reward": has_reward[False]})
    siblings: dict[tuple[int, str], list[LoggedRollout]] = {}
    for key, own in sample.kept.items():
        for rollout in own:
            siblings.setdefault((key, rollout.example.prompt_text), []).append(rollout)
    in_order = sorted(siblings.values(), key=lambda own: (own[0].step, own[0].row_number))
    return Log(in_order, has_reward[True], step_column is not None)


def pairs_in_log(log: Log, group_column: str | None, seed: int) -> tuple[Sequence[Pair], list[Rating], bool]:
    """The best and the worst rollout of each prompt and step, all rollouts, and whether the rewards order the pairs.

    They cannot where few prompts have rollouts that differ in reward. All rollouts are then paired in no order.
    """

    def unrated(rollout: LoggedRollout) -> Rating:
        example, number = rollout.example, rollout.row_number
        return Rating(example, number, "", group_of(example.columns, group_column, example), number)

    pairs, samples = [], [unrated(each) for own in log.siblings for each in own]
    for own in log.siblings:
        best, worst = max(own, key=lambda each: each.reward), min(own, key=lambda each: each.reward)
        if best.reward > worst.reward and best.example.response != worst.example.response:
            pairs.append(unrated(best).over(unrated(worst)))
    if len(samples) < 2:
        raise InputError("it has only one rollout with a reward.")
    is_ranked = len({pair.group for pair in pairs}) >= FEWEST_RANKED_GROUPS
    return pairs if is_ranked else pair_ratings(samples, seed), samples, is_ranked
