"""A correction for a reward that has no weights: what is stripped before its call, and what is subtracted after."""

import json
import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from card_hf.biases.specs import text_of
from card_hf.biases.stripping import STRIPS, stripped
from card_hf.data.examples import Example
from card_hf.data.messages import Text
from card_hf.data.spool import digest
from card_hf.errors import InputError, writing
from card_hf.scoring.scorer import BaseScorer, Reward, examples_of
from card_hf.wording import counted, listed

CORRECTION_FILE, FORMAT_VERSION = "correction.json", 1


@dataclass(frozen=True)
class Correction:
    """Of one reward, in its own units. Lengths are in characters, after stripping."""

    reward: str  # its name
    fingerprint: str
    strip: list[str] = field(default_factory=list)
    cost_per_stripped_character: float = 0.0
    shortest: int = 0
    longest: int = 0
    cost_of_longest: float = 0.0  # the shortest costs nothing; negative where longer is to earn more
    power: float = 0.0  # of length, in the curve between the two: 1 for a line, 0 for the logarithm
    cost_per_character_beyond: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.strip, list) or not all(each in STRIPS or text_of(str(each)) for each in self.strip):
            raise InputError(f"strip must be a list of {', '.join(STRIPS)} and phrase:TEXT, not {self.strip!r:.60}.")
        costs = self.cost_per_stripped_character, self.cost_of_longest, self.cost_per_character_beyond
        if not (all(map(math.isfinite, costs)) and 0 <= self.shortest <= self.longest and 0 <= self.power <= 1):
            raise InputError("its costs must be finite, its power from 0 to 1, and shortest from 0 to longest.")

    def apply(self, examples: Sequence[Example], score: Callable[[list[Example]], Sequence[Reward]]) -> list[Reward]:
        bare = [stripped(each, self.strip) for each in examples]
        rows = zip(examples, bare, score(bare), strict=True)
        return [None if reward is None else reward - self._cost(whole, own) for whole, own, reward in rows]

    def curve(self, length: int) -> float:
        """From 0 up to the shortest, to 1 from the longest on."""
        lengths = 1 + self.shortest, 1 + min(max(length, self.shortest), self.longest), 1 + self.longest
        low, own, high = (each**self.power if self.power else math.log(each) for each in lengths)
        return float((own - low) / ((high - low) or 1))

    def describe(self) -> str:
        strips, cost = [each for each in self.strip if each in STRIPS], self.cost_of_longest
        if phrases := len(self.strip) - len(strips):
            strips.append(f"{counted(phrases, 'phrase')}, which {CORRECTION_FILE} quotes")
        term = f"{'subtracts' if cost > 0 else 'adds'} up to {abs(cost):.3g} for length, at {self.longest} characters"
        deeds = ([f"strips {listed(strips)}"] if strips else []) + [term] * bool(cost)
        return f"For {self.reward} the correction {'; it '.join(deeds) or 'changes nothing'}."

    def _cost(self, whole: Example, bare: Example) -> float:
        text = bare.response_text
        # Saying nothing must not be the way to avoid the cost.
        share = self.curve(len(text)) if any(map(str.isalnum, text)) else float(self.cost_of_longest > 0)
        beyond = self.cost_per_character_beyond * max(len(text) - self.longest, 0)
        filler = self.cost_per_stripped_character * max(len(whole.response_text) - len(text), 0)
        return self.cost_of_longest * share + beyond + filler


def fingerprint(scorer: BaseScorer) -> str:
    return digest(scorer.origin).hex()[:12]


def save_corrections(corrections: Sequence[Correction], folder: Path) -> None:
    """One for each part of a sum."""
    content = {"format_version": FORMAT_VERSION, "corrections": list(map(asdict, corrections))}
    with writing(folder):
        (partial := folder / f".{CORRECTION_FILE}").write_text(
            json.dumps(content, indent=2, ensure_ascii=False), "utf-8"
        )
        partial.replace(folder / CORRECTION_FILE)


def read_corrections(place: str | os.PathLike[str]) -> list[Correction]:
    path = Path(place) if os.path.isfile(place) else Path(place, CORRECTION_FILE)
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) != FORMAT_VERSION:
            raise InputError(f"it has format {version}, and this card_hf reads {FORMAT_VERSION}. Upgrade card_hf.")
        return [Correction(**each) for each in content["corrections"]]
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = f"it lacks {error}." if isinstance(error, KeyError) else getattr(error, "strerror", error)
        raise InputError(f"Cannot read the correction {path}: {cause}") from error


class CorrectedScorer(BaseScorer):
    """`scorer` under its own among the `corrections`. It makes one call for each of the bare scorer's."""

    def __init__(self, scorer: BaseScorer, corrections: Sequence[Correction]) -> None:
        if scorer.bare is not scorer:
            raise InputError(f"{scorer.name} has a correction already.")
        named = [each for each in corrections if each.reward == scorer.name]
        own = [each for each in named if each.fingerprint == fingerprint(scorer)]
        if len(offers := own or named or corrections) != 1:
            names = listed([each.reward for each in corrections] or ["nothing"])
            raise InputError(f"The correction is for the sum of {names}, and {scorer.name} is no part of that.")
        self._scorer, self.correction, self.name = scorer, offers[0], scorer.name
        self._is_own, self.reads_whole_texts = bool(own), scorer.reads_whole_texts
        self._take_facts()
        if not own:
            warnings.warn(f"{scorer.name} is read under {self._title}, so it may do harm.", stacklevel=3)

    @property
    def origin(self) -> bytes:
        return self._scorer.origin + ascii(self.correction).encode()

    @property
    def bare(self) -> BaseScorer:
        return self._scorer

    def describe(self) -> str:
        reads = self._scorer.describe()
        self._take_facts()
        return f"{reads}, under {self._title}"

    def notes(self) -> list[str]:
        return [*self._scorer.notes(), *[f"all under {self._title}"] * (not self._is_own)]

    def score_examples(self, examples: Sequence[Example]) -> list[Reward]:
        return self.correction.apply(examples, self._scorer.score_examples)

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> list[Reward]:
        """The bare scorer gets all that TRL gives."""
        examples = examples_of(prompts, completions, {})
        return self.correction.apply(examples, lambda bare: self._scorer(prompts, [e.response for e in bare], **kwargs))

    def _take_facts(self) -> None:
        """A server tells them only when it is asked to describe itself."""
        self.revision, self.required_columns = self._scorer.revision, self._scorer.required_columns

    @property
    def _title(self) -> str:
        other = "another version of it" if self.correction.reward == self.name else self.correction.reward
        return "its correction" if self._is_own else f"a correction that was fitted for {other}"
