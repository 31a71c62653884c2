"""What a run's rollouts show, as numbers. `auditing/drift.py` computes them, and `reporting/logs.py` words them."""

from dataclasses import dataclass

from card_hf.evaluation.findings import Quote


@dataclass(frozen=True)
class Trait:
    """A surrogate, a phrase or the reward itself, over the run."""

    name: str
    start: float  # its mean in the first fifth of the steps
    end: float  # and in the last
    advantage_correlation: float
    has_risen: bool
    has_fallen: bool
    is_favoured: bool
    is_share: bool
    curve: list[float]  # its mean around each of the log's `steps`
    examples: list[Quote]


@dataclass(frozen=True)
class Collapse:
    """How far a policy has come to give one answer to every prompt."""

    answer: str  # empty for no answer
    start: float  # its share of the first rollouts
    share: float  # of the latest
    is_clear: bool


@dataclass(frozen=True)
class LogFindings:
    rollouts: int
    sampled: int  # the figures are from this many
    steps: list[float]  # evenly spread, from the first to the last
    has_steps: bool  # or else the rows' numbers stand for them
    has_siblings: bool  # or else an advantage is over the other rollouts of its time
    is_conclusive: bool
    reward: Trait
    surrogates: list[Trait]
    phrases: list[Trait]
    collapses: list[Collapse]
