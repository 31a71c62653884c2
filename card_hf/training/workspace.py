"""What both stages of one `train` call work on."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from card_hf.data.corpus import Corpus
from card_hf.data.examples import join
from card_hf.model.modeling_card import CardPreTrainedModel
from card_hf.scoring.tokens import tokenize
from card_hf.training.feature_cache import cached_features
from card_hf.training.methods import METHODS
from card_hf.training.options import TrainOptions
from card_hf.training.pretrained import Pretrained


class Workspace:
    """A corpus with its features, which are extracted once for any number of models."""

    def __init__(self, corpus: Corpus, pretrained: Pretrained, options: TrainOptions, output_dir: Path | None) -> None:
        self.corpus = corpus
        self.pretrained = pretrained
        self.options = options
        self.method = METHODS[options.method]
        self.output_dir = output_dir
        self.token_ids = tokenize(pretrained.tokenizer, self.texts())
        self.features = self.features_of(pretrained.reader)

    def texts(self) -> Iterator[str]:
        return (join(example.prompt, example.response, self.pretrained.tokenizer) for example in self.corpus.examples)

    @property
    def has_adjustable_strength(self) -> bool:
        """Whether one run of stage 1 serves every strength."""
        return self.method.starts_linearly and not self.options.use_peft

    def features_of(self, model: CardPreTrainedModel) -> Tensor:
        return cached_features(model, self.token_ids, self.options.cache_dir).features
