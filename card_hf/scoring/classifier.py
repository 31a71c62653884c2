"""A bridge, to be deleted once all use `ModelScorer`."""

from card_hf.scoring.model_scorer import ModelScorer


class ClassifierScorer(ModelScorer):
    cut_text_count = property(lambda self: self.long_text_count)
    text_pair = property(lambda self: self.format.text_pair)
    guard = property(lambda self: self.reader.guard)
