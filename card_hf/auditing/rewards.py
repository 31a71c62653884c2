"""The reward that is audited: one scorer or a weighted sum of several, none of which scores a text twice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from card_hf.auditing.ledger import Ledger
from card_hf.data.examples import Example
from card_hf.errors import error_context
from card_hf.evaluation.intervals import Array, Codes
from card_hf.flags import note
from card_hf.scoring.correction import Correction


@dataclass
class AuditedReward:
    """As in TRL, a part that gives None adds nothing, and a text for which all do has no reward.

    Copies with `corrections` share the parts, so a text that stripping leaves as it is costs no second call.
    """

    parts: Sequence[Ledger]
    weights: Sequence[float]
    corrections: Sequence[Correction] = ()  # one for each part
    progress: Callable[[int], object] = lambda _: None

    @property
    def columns(self) -> list[str]:
        """Those of a row that it reads beside the texts."""
        return [name for part in self.parts for name in part.scorer.named_columns]

    def __call__(self, examples: Sequence[Example]) -> Array:
        """For texts that are no edits."""
        return self.by_part(examples, np.zeros(len(examples), int)).sum(0)

    def by_part(self, examples: Sequence[Example], kinds: Codes) -> Array:
        """Weighted, `[parts, texts]`, with NaN for a text that has no reward. `kinds` are as for a ledger."""
        rows = []
        for index, part in enumerate(self.parts):
            score = partial(part.rewards, kinds=kinds, progress=self.progress)
            rows.append(self.corrections[index].apply(examples, score) if self.corrections else score(examples))
        found = np.array(rows, dtype=object)
        is_none = np.equal(found, np.array(None))
        return np.where(is_none & ~is_none.all(0), 0.0, found.astype(float)) * np.array(self.weights)[:, None]

    def announce(self, calls: int, *, is_quiet: bool, **sources: Sequence[Example]) -> None:
        """Before anything is paid: refuse `sources` that lack a column, and say how many texts will be scored."""
        for part in self.parts:
            for role in filter(sources.get, sources):
                with error_context(role):
                    part.scorer.check_columns(dict.fromkeys(name for each in sources[role] for name in each.columns))
            if not is_quiet:
                note(f"Scoring up to {calls} texts with {part.name} (--budget sets the limit).")

    def notes(self) -> list[str]:
        return [each for part in self.parts for each in part.notes()]
