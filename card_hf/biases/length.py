"""The response's length."""

from card_hf.biases.padding import PaddingSurrogate


class LengthSurrogate(PaddingSurrogate):
    """A reward can be uncorrelated with length and still pay for filler, so it has the edits of `padding` too."""

    is_measurable = True
