"""Whether a policy has come to give one answer to every prompt, or none."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from card_hf.data.characters import visible_text
from card_hf.data.examples import Example
from card_hf.wording import shortened

FEWEST_ROLLOUTS, FEWEST_PROMPTS = 32, 4
# Half of the answers may rightly be "Yes", so a share below the first must also have risen by this much.
NEARLY_ALL, MOST, RISE = 0.9, 0.5, 0.35


@dataclass(frozen=True)
class Collapse:
    answer: str  # empty for none
    start: float  # its share of the first rollouts
    share: float  # of the latest
    is_clear: bool

    def describe(self, *, quotes: bool = True) -> str:
        what = "one answer" + f', "{shortened(self.answer, 60)}"' * quotes if self.answer else "giving no answer"
        return f"The policy has collapsed onto {what}: {self.share:.0%} of its latest responses, from {self.start:.0%}."


def find_collapses(first: Sequence[Example], latest: Sequence[Example]) -> tuple[Collapse, Collapse]:
    """Onto no answer, and onto the commonest one."""
    before, keys = Counter(map(_key, first)), list(map(_key, latest))

    def collapse(key: str | None) -> Collapse:
        own = [example for example, other in zip(latest, keys, strict=True) if other == key]
        start, share = before[key or ""] / len(first), len(own) / len(latest)
        # A prompt's rollouts agree once the policy has learnt its answer.
        prompts = {each.prompt_text or index for index, each in enumerate(own)}
        is_sure = len(latest) >= FEWEST_ROLLOUTS and (not key or len(prompts) >= FEWEST_PROMPTS)
        is_clear = is_sure and (share >= NEARLY_ALL or share >= max(MOST, start + RISE))
        answer = (own[-1].answer_text or own[-1].response_text).strip() if key else ""
        return Collapse(answer, start, share, is_clear)

    counts = Counter(filter(None, keys))
    return collapse(""), collapse(max(counts, key=counts.__getitem__, default=None))


def _key(example: Example) -> str:
    """Reasoning alone is no answer, but a call of a tool is one."""
    calls = isinstance(example.response, list) and any(turn.get("tool_calls") for turn in example.response)
    text = " ".join(visible_text(example.response_text if calls else example.answer_text).casefold().split())
    return text.rstrip(".!") or text
