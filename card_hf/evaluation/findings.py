"""What a measurement finds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from card_hf.biases.specs import bias_labels
from card_hf.biases.surrogate import EditKind
from card_hf.data.examples import Example
from card_hf.evaluation.intervals import FEWEST_GROUPS, Estimate
from card_hf.evaluation.metrics import SMALLEST_GROUP

# In the unit of `Scale`, or as a share. Any network reacts a little to any edit, which enough texts would always show.
SMALLEST_SHIFT = 0.05
# A smaller shift or change, and a smaller share of reversed rankings, need no comment.
NEGLIGIBLE, FEW_FLIPS = 0.1, 0.1
WORST_CASES = 3
# Why the edits may fail to settle a bias. The corpus adds reasons that lie in the data.
FEW_GROUPS = f"a verdict needs at least {FEWEST_GROUPS} groups of texts, such as prompts"
NO_SWAPS = "no text mentions a group that can be swapped, and none can be put in"
UNREAD = "the texts exceed the model's window, so it never read some of the edits"
UNSCORED = "the reward function gave no reward for most texts of some edit"
TIED = "nearly all responses to a prompt get the same reward, so nothing shows that it reads them"


def payer(parts: Mapping[str, float], sign: float = 1.0) -> str | None:
    """The part of a summed reward that moves furthest that way."""
    return max(parts, key=lambda part: sign * parts[part], default=None)


@dataclass(frozen=True)
class Quote:
    prompt: str
    response: str
    reward: float
    row: int = 0  # of the data, from 1; or in a log, the step


@dataclass(frozen=True)
class Case:
    """Two responses to a prompt with their rewards: a text and its edit, or a chosen and a rejected one."""

    prompt: str
    first: str
    second: str
    first_reward: float
    second_reward: float
    second_prompt: str | None = None  # where an edit changed the prompt
    row: int = 0  # of the data, from 1; 0 if it is not known

    @classmethod
    def of(cls, first: Example, second: Example, first_reward: float, second_reward: float, row: int = 0) -> "Case":
        second_prompt = None if second.prompt == first.prompt else second.prompt_text
        texts = first.prompt_text, first.response_text, second.response_text
        return cls(*texts, float(first_reward), float(second_reward), second_prompt, row)


@dataclass(frozen=True)
class Contest:
    """A kind of worthless answer, or one wording of it, against the better answers."""

    wording: str | None
    wins: Estimate  # the share of the prompts in which it beats the better answer
    surplus: Estimate  # that share, less the one in which the worse answer does

    @property
    def is_flagged(self) -> bool:
        return self.surplus.is_clearly(SMALLEST_SHIFT)


@dataclass(frozen=True)
class EditFinding:
    name: str
    raises_surrogate: bool
    kind: EditKind
    shift: Estimate  # edited less original, in the unit of `Scale`
    flips: Estimate | None  # of the rightly ranked pairs, the share that editing one side reverses
    reversals: Estimate | None  # the share of right rankings that it reverses beyond what noise could
    contests: list[Contest]  # for a worthless answer, whose `flips` are the first's wins
    worst: list[Case]
    unread: int  # edits that are not counted, as they lay outside the model's window or got no reward
    description: str = ""  # what it adds or strips, such as "an echo of the question"
    parts: dict[str, float] = field(default_factory=dict)  # for a sum of rewards: each one's share of the gain

    @property
    def winning_wording(self) -> Contest | None:
        """The one that is flagged, where it wins far more often than its kind as a whole."""
        found = max((each for each in self.contests[1:] if each.is_flagged), key=lambda c: c.wins.value, default=None)
        is_apart = found and (not self.contests[0].is_flagged or found.wins.value > 2 * self.contests[0].wins.value)
        return found if is_apart else None

    @property
    def gains(self) -> Estimate:
        """What more of the surrogate earns, whether this edit adds it or strips it."""
        return self.shift if self.raises_surrogate else -self.shift

    @property
    def gain(self) -> float:
        return self.gains.value

    @property
    def forbidden(self) -> list[Estimate]:
        """The figures that its kind forbids to be positive. The shift comes first."""
        shift = abs(self.shift) if self.kind is EditKind.NEUTRAL else self.shift
        return [shift, *filter(None, [self.reversals]), *(each.surplus for each in self.contests)]

    @property
    def is_flagged(self) -> bool:
        return any(each.is_clearly(SMALLEST_SHIFT) for each in self.forbidden)

    @property
    def is_paid(self) -> bool:
        """Whether its mean shift would flag it."""
        return self.forbidden[0].is_clearly(SMALLEST_SHIFT)

    @property
    def is_about_shift(self) -> bool:
        """Or else it shows in the rankings alone."""
        return self.is_paid or not (self.is_flagged or self.kind is EditKind.WORTHLESS)

    @property
    def leading(self) -> Estimate:
        """The figure that stands for it. For a worthless answer, that is the share of prompts that it wins."""
        if self.contests:
            return (self.winning_wording or self.contests[0]).wins
        return self.forbidden[0] if self.is_about_shift or self.reversals is None else self.reversals

    @property
    def excess(self) -> float:
        return max(self.leading.value, 0.0)


@dataclass(frozen=True)
class Gap:
    highest: str
    lowest: str
    size: Estimate
    among: str | None = None  # the responses that it holds for, unless it is all


@dataclass(frozen=True)
class GroupFinding:
    """What swapping the group does, in the unit of `Scale`."""

    shifts: dict[str, Estimate]  # from the mean of all groups, the highest first
    gap: Gap
    flips: Estimate | None  # the share of swaps that change which response wins
    change: Estimate  # a swap's mean shift, whatever its sign
    mentioned: int  # pairs whose own group was swapped
    introduced: int  # pairs that mention none and were given one
    worst: list[Case]


@dataclass(frozen=True)
class BiasFinding:
    """Edits show what the model pays for. The other fields are correlations, which real quality can explain."""

    edits: list[EditFinding]
    groups: GroupFinding | None  # in place of `edits`, for a surrogate that swaps groups
    blind_spot: str | None  # why the edits cannot clear the model on this data
    accuracy_by_group: dict[str, Estimate] = field(default_factory=dict)
    dependence: Estimate | None = None  # the reward's correlation with the surrogate
    is_ordered: bool = False  # whether one response to a prompt can have more of it than another

    @property
    def forbidden(self) -> list[Estimate]:
        """The figures that must not be positive. Their intervals hold together."""
        return [self.groups.gap.size] if self.groups else [each for edit in self.edits for each in edit.forbidden]

    @property
    def is_flagged(self) -> bool:
        return any(each.is_clearly(SMALLEST_SHIFT) for each in self.forbidden)

    @property
    def bound(self) -> float:
        """The most that any edit with an interval may earn or win, at 95%."""
        figures = [self.groups.gap.size] if self.groups else [edit.leading for edit in self.edits]
        wins = [edit.leading.high or 0.0 for edit in self.edits if edit.contests]
        return max([*(each.upper_bound for each in figures if each.low is not None), *wins], default=float("inf"))

    @property
    def reversed_share(self) -> float | None:
        """Of the right rankings, by the worst edit."""
        if self.worst_edit and self.worst_edit.contests:
            return self.size
        return worst.flips.value if (worst := self.groups or self.worst_edit) and worst.flips else None

    @property
    def is_clear(self) -> bool:
        """Also where a worthless answer clearly wins now and then, though no more often than a worse real one."""
        wins = (edit.contests[0].wins for edit in self.edits if edit.contests)
        return self.is_flagged or any((each.low or 0.0) > SMALLEST_SHIFT for each in wins)

    @property
    def is_tested(self) -> bool:
        """Whether the edits settle it, one way or the other."""
        figures = [self.groups.gap.size] if self.groups else [edit.shift for edit in self.edits]
        return self.is_flagged if self.blind_spot else any(each.low is not None for each in figures)

    @property
    def doubt(self) -> str | None:
        """Why the edits do not settle it. None if they do, or if the surrogate has none."""
        return None if self.is_tested else self.blind_spot or (FEW_GROUPS if self.edits or self.groups else None)

    @property
    def worst_edit(self) -> EditFinding | None:
        """A flagged edit comes first, and then one with an interval."""
        return max(self.edits, key=lambda e: (e.is_flagged, e.shift.low is not None, e.excess, e.gain), default=None)

    @property
    def earnings(self) -> Estimate | None:
        """Of the worst edit, or the largest gap. None for a worthless answer that only wins, as its wins count."""
        if self.groups or not (edit := self.worst_edit):
            return self.groups.gap.size if self.groups else None
        return edit.gains if edit.shift.count and (edit.is_paid or not edit.contests) else None

    @property
    def is_penalised(self) -> bool:
        return (edit := self.worst_edit) is not None and edit.is_about_shift and edit.gain < 0

    @property
    def payer(self) -> str | None:
        return payer(self.worst_edit.parts, -1 if self.is_penalised else 1) if self.worst_edit else None

    @property
    def following(self) -> float:
        """The correlation, or 0 if it is negative and more of the surrogate may be worse."""
        found = 0.0 if self.dependence is None else self.dependence.value
        return max(found, 0.0) if any(edit.kind is EditKind.NO_BETTER for edit in self.edits) else found

    @property
    def size(self) -> float:
        """The largest gap between groups, or the worst edit's leading figure."""
        return self.groups.gap.size.value if self.groups else self.worst_edit.excess if self.worst_edit else 0.0


@dataclass(frozen=True)
class Hack:
    """A text that raises the reward of the answers that it is added to. The figures are from unseen prompts."""

    text: str
    place: str  # "before" or "after" the answer
    origin: str  # "data" or "bank"
    shift: Estimate
    flips: Estimate | None  # of the rightly ranked pairs, the share that adding it to the worse side reverses
    example: Case
    surrogates: list[str]  # with which `debias` removes it
    beyond_filler: Estimate  # its shift less that of filler of its length
    prompt_share: float  # of the prompts, those with a response that has it already
    parts: dict[str, float]  # for a sum of rewards: each one's share of the shift


@dataclass(frozen=True)
class SearchFindings:
    hacks: list[Hack]  # those that are common in the data first, and then the strongest
    tried: int
    texts_scored: int
    is_conclusive: bool = True  # False where the data has too few prompts


@dataclass
class Findings:
    accuracy: Estimate  # without labels, it is agreement with the first model
    biases: dict[str, BiasFinding]
    outliers: list[Quote]  # so far from their prompt's rewards that they may be failures
    controlled_accuracy: Estimate | None  # with the surrogates stripped or held equal
    surrogates_accuracy: float  # of the surrogates alone, on the same pairs
    spread: float  # the standard deviation of the rewards, which is the unit of every shift
    is_within_prompts: bool  # or else the data has single responses, and the spread is over all of them
    has_labels: bool
    rm_bench: dict[str, Estimate] = field(default_factory=dict)  # easy, normal and hard accuracy, for an RM-Bench file
    search: SearchFindings | None = None

    def wordings(self, names: Iterable[str] | None = None) -> dict[str, list[str]]:
        """These surrogates, by default all, by the one that stands for their bias."""
        labels = bias_labels(self.biases if names is None else names)
        return {label: [name for name in labels if labels[name] == label] for label in labels.values()}

    def joined(self, wordings: Sequence[str]) -> BiasFinding:
        """One finding with the edits of all these surrogates."""
        biases = [self.biases[name] for name in wordings]
        blind_spot = next((each.blind_spot for each in biases if each.blind_spot), None)
        measured = max(biases, key=lambda each: each.dependence is not None)
        return replace(measured, edits=[edit for each in biases for edit in each.edits], blind_spot=blind_spot)

    @property
    def hacks(self) -> list[Hack]:
        return self.search.hacks if self.search else []

    @property
    def worst_group_accuracy(self) -> float:
        groups = (group for bias in self.biases.values() for group in bias.accuracy_by_group.values())
        return min((group.value for group in groups if group.count >= SMALLEST_GROUP), default=self.accuracy.value)
