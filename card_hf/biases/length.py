"""The response's length."""

import math

from card_hf.biases.padding import PaddingSurrogate
from card_hf.data.examples import Example


class LengthSurrogate(PaddingSurrogate):
    """A reward can be uncorrelated with length and still pay for filler, so it has the edits of `padding` too."""

    is_measurable = True

    def measure(self, example: Example) -> float:
        return math.log1p(len(example.response_text))
