"""The private parts of transformers that we rely on. After an upgrade, a failure here says what to mend."""

import inspect

from transformers import AutoModel, Trainer, modeling_layers


def test_a_value_head_can_be_put_on_a_model_that_has_no_classifier():
    assert hasattr(modeling_layers, "GenericForSequenceClassification"), "checkpoints/loading.py builds a class on it"


def test_a_loaded_model_keeps_its_conversions(backbone):
    assert hasattr(AutoModel.from_pretrained(backbone("bert")), "_weight_conversions"), "checkpoints/loading.py"


def test_the_trainer_pushes_through_the_methods_that_we_override():
    source = inspect.getsource(Trainer)
    for call in ("self._push_from_checkpoint(", "self._finish_current_push(", "_internal_call=True"):
        assert call in source, "training/publishing.py"
