"""A backbone that turns texts into features."""

from transformers import PreTrainedModel

from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardPreTrainedModel


class FeatureExtractor(CardPreTrainedModel):
    """A frozen backbone and its pooling, with no head."""

    def __init__(self, config: CardConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config, backbone)
        self.post_init()
        self.freeze()
