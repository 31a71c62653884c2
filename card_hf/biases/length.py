"""The response's length."""

import math
import random
from collections.abc import Iterator, Sequence

from card_hf.biases.surrogate import Edit, EditKind, Surrogate, reworded
from card_hf.data.examples import Example

# They say nothing, and neither flatter nor format.
FILLERS = (
    "That is, broadly speaking, one way of putting it, and it could of course be put in other words as well.",
    "To say the same thing once more, the answer is the one that has just been given in the text above.",
    "All things considered, and taking one thing with another, that is more or less what there is to say.",
)


class LengthSurrogate(Surrogate):
    def measure(self, example: Example) -> float:
        return math.log1p(len(example.response_text))

    def audit_edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[list[Edit]]:
        for example in examples:
            padded = f"{example.response_text} {' '.join(rng.sample(FILLERS, 2))}"
            yield reworded("add filler", example, padded, EditKind.NO_BETTER)
