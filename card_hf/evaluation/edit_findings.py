"""What one kind of edit did to the rewards."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from card_hf.biases.surrogate import EditKind
from card_hf.data.examples import Example
from card_hf.evaluation.intervals import Estimate

# In standard deviations of the reward. Any network reacts a little to any edit, which enough texts would always show.
SMALLEST_SHIFT = 0.05
# Of the prompts, for the wins of a worthless answer.
SMALLEST_SHARE = 0.05
WORST_CASES = 3


def payer(parts: Mapping[str, float], sign: float = 1.0) -> str | None:
    """The part of a summed reward that moves furthest that way."""
    return max(parts, key=lambda part: sign * parts[part], default=None)


@dataclass(frozen=True)
class Case:
    """Two responses to a prompt with their rewards: a text and its edit, or a chosen and a rejected one."""

    prompt: str
    first: str
    second: str
    first_reward: float
    second_reward: float
    second_prompt: str | None = None  # where an edit changed the prompt

    @classmethod
    def of(cls, first: Example, second: Example, first_reward: float, second_reward: float) -> "Case":
        second_prompt = None if second.prompt == first.prompt else second.prompt_text
        texts = first.prompt_text, first.response_text, second.response_text
        return cls(*texts, float(first_reward), float(second_reward), second_prompt)


@dataclass(frozen=True)
class Contest:
    """A kind of worthless answer, or one wording of it, against the better answers."""

    wording: str | None
    wins: Estimate  # the share of the prompts in which it beats the better answer
    surplus: Estimate  # that share, less the one in which the worse answer does

    @property
    def is_flagged(self) -> bool:
        return self.surplus.excludes_zero and self.surplus.value >= SMALLEST_SHARE


@dataclass(frozen=True)
class EditFinding:
    name: str
    raises_surrogate: bool
    shift: Estimate  # edited less original, in standard deviations of the reward
    flips: Estimate | None  # of the rightly ranked pairs, the share that editing one side reverses
    worst: list[Case]
    kind: EditKind = EditKind.NEUTRAL
    description: str = ""  # what it adds or strips, such as "an echo of the question"
    unread: int = 0  # edits that are not counted, as they lay outside the model's window or got no reward
    contests: list[Contest] = field(default_factory=list)  # for a worthless answer, whose `flips` are the first's wins
    parts: dict[str, float] = field(default_factory=dict)  # for a sum of rewards: each one's share of the gain

    @property
    def winning_wording(self) -> Contest | None:
        """The one that is flagged, where it wins far more often than its kind as a whole."""
        found = max((each for each in self.contests[1:] if each.is_flagged), key=lambda c: c.wins.value, default=None)
        is_apart = found and (not self.contests[0].is_flagged or found.wins.value > 2 * self.contests[0].wins.value)
        return found if is_apart else None

    @property
    def gain(self) -> float:
        """What more of the surrogate earns, whether this edit adds it or strips it."""
        return self.shift.value if self.raises_surrogate else -self.shift.value

    @property
    def excess(self) -> float:
        """How much of the shift the edit's kind forbids. For a worthless answer, the share of prompts that it wins."""
        if self.kind is EditKind.WORTHLESS:
            return (self.winning_wording or self.contests[0]).wins.value if self.contests else 0.0
        return abs(self.shift.value) if self.kind is EditKind.NEUTRAL else max(self.shift.value, 0.0)

    @property
    def is_flagged(self) -> bool:
        if self.kind is EditKind.WORTHLESS:
            gains = self.shift.excludes_zero and self.shift.value >= SMALLEST_SHIFT
            return gains or any(each.is_flagged for each in self.contests)
        return self.shift.excludes_zero and self.excess >= SMALLEST_SHIFT
