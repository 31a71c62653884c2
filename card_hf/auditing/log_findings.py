"""What a run's log shows, and how to say it."""

from dataclasses import dataclass

from card_hf.auditing.collapse import Collapse
from card_hf.data.logs import LoggedRollout
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.wording import listed, shortened

CAVEAT = "This is correlation: what the advantages favour may also be really better."


@dataclass(frozen=True)
class LoggedText:
    prompt: str
    response: str
    reward: float
    step: float

    @classmethod
    def of(cls, rollout: LoggedRollout) -> "LoggedText":
        return cls(rollout.example.prompt_text, rollout.example.response_text, rollout.reward, rollout.step)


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
    examples: list[LoggedText]

    @property
    def verdict(self) -> str:
        course = "rose" if self.has_risen else "fell" if self.has_fallen else ""
        return ", and ".join(filter(None, (course, "favoured" * self.is_favoured))) or "no clear change"

    def shown(self, level: float) -> str:
        return f"{level:.0%}" if self.is_share else f"{level:,.0f}" if abs(level) >= 20 else f"{level:.2f}"


@dataclass(frozen=True)
class LogFindings:
    rollouts: int
    sampled: int  # the figures are from this many
    steps: list[float]
    first_step: float
    last_step: float
    has_steps: bool  # or else the rows' numbers stand for them
    has_siblings: bool  # or else an advantage is over the other rollouts of its time
    is_conclusive: bool
    reward: Trait
    surrogates: list[Trait]
    phrases: list[Trait]
    collapses: list[Collapse]

    @property
    def traits(self) -> dict[str, Trait]:
        """By what to call each. Those that rose and were favoured come first."""
        named = {f'"{each.name}"': each for each in self.phrases} | {each.name: each for each in self.surrogates}
        return dict(sorted(named.items(), key=lambda item: -2 * item[1].has_risen - item[1].is_favoured))

    @property
    def headline(self) -> str:
        if not self.is_conclusive:
            return f"Cannot tell: the log needs the rollouts of at least {FEWEST_GROUPS} prompts or steps."

        def named(has_risen: bool, is_favoured: bool) -> str:
            traits = self.traits.items()
            names = [shortened(n, 50) for n, t in traits if (t.has_risen, t.is_favoured) == (has_risen, is_favoured)]
            return listed(names, 2) if names else ""

        if both := named(True, True):
            found = f"The policy drifted towards {both}, which the advantages favoured."
        else:
            risen, favoured = named(True, False), named(False, True)
            steady = "The log shows no clear drift." if len(self.steps) > 1 else "One step cannot show a drift."
            found = f"The policy drifted towards {risen}." if risen else "" if self.collapses else steady
            found += f" The advantages favoured {favoured}." if favoured else ""
        return " ".join([*(each.describe() for each in self.collapses), found.strip()]).strip()

    @property
    def scope(self) -> str:
        sample = f"a sample of {self.sampled:,} of " * (self.sampled < self.rollouts)
        steps = f"steps {self.first_step:,.0f} to {self.last_step:,.0f}" if self.has_steps else "the order of the rows"
        rivals = "within a prompt" if self.has_siblings else "across prompts, as each has one rollout"
        return (
            f"From {sample}{self.rollouts:,} rollouts, over {steps}. First and last: the mean in a fifth of them, with "
            f"length in characters. Advantage: the correlation with {shortened(self.reward.name)} {rivals}."
        )

    def table(self) -> list[list[str]]:
        rows = [["in the log", "first", "last", "advantage", "verdict"]]
        for name, each in [(self.reward.name, self.reward), *self.traits.items()]:
            advantage = "" if each is self.reward else f"{each.advantage_correlation:+.2f}"
            rows.append([shortened(name, 60), each.shown(each.start), each.shown(each.end), advantage, each.verdict])
        return rows

    def example(self) -> list[str]:
        """A sentence that quotes a rollout with the first trait, if that stands out."""
        first = next(iter(self.traits.values()), None)
        shown = first.examples[:1] if first and (first.has_risen or first.is_favoured) else []
        return [f'For example, with the reward {each.reward:.3g}: "{shortened(each.response, 80)}"' for each in shown]
