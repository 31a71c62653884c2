"""The settings of `train`."""

from dataclasses import dataclass

from card_hf.biases.specs import parse_request
from card_hf.commands.fitting_settings import FittingOptions
from card_hf.errors import InputError
from card_hf.flags import DATA, MODEL, TRAINING, USUAL, option
from card_hf.training.methods import DECODER_TOKENS, METHODS

NOT_FOR_ANNOTATORS = ("method", "strength", "bias_free_size", "spurious_size", "tune", "rewrites", "trusted")
NOT_FOR_CLASSIFIERS = (
    *("method", "annotator_column", "unlabeled"),
    *("bias_free_size", "spurious_size", "vae_learning_rate", "vae_max_steps"),
)


@dataclass(kw_only=True)
class TrainOptions(FittingOptions):
    """Train a reward model on preference pairs."""

    backbone: str | None = option(None, "Id or folder of a text model. Default: MiniLM, or the paper's BERT.", USUAL)
    method: str = option("card", "Our recipe, the paper's, or no debiasing.", choices=tuple(METHODS))
    annotator_column: str | None = option(None, "Who gave each label. Debiases by comparing them.", DATA)
    annotator_latents: int = option(8, "The most latents that the annotators may use together.")
    max_length: int | None = option(
        None,
        "Tokens per window. Longer texts take several windows and are never cut. With keep_architecture, longer pairs "
        "are left out, and the default is 1,024.",
        MODEL,
    )
    decoder: str = option("openai-community/gpt2", "The causal language model in the paper's token decoder.")
    decoder_tokens: int = option(
        DECODER_TOKENS, "How many of a text's tokens that decoder reconstructs: the last ones."
    )
    vae_learning_rate: float | None = option(None, "Stage 1's learning rate. Default: 1e-3.", TRAINING)
    vae_max_steps: int | None = option(
        None, "Stage 1's steps. Default: one epoch and at least 60; with tune or the paper's, three and 300.", TRAINING
    )
    vae_per_device_train_batch_size: int = option(240, "Texts in a batch of stage 1.", TRAINING)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method not in METHODS:
            raise InputError(f"Unknown method {self.method!r}; choose from {', '.join(METHODS)}.")
        if self.keep_architecture and not self.tunes_backbone:
            raise InputError("keep_architecture trains the backbone on the labels, so it needs tune lora or full.")
        if self.tune_layers is not None and not self.keep_architecture:
            raise InputError("tune_layers needs keep_architecture, with tune lora or full.")
        if self.keep_architecture:
            self._refuse(NOT_FOR_CLASSIFIERS, "keep_architecture trains a stock classifier and no VAE")
        if self.annotator_column is not None:
            self._refuse(NOT_FOR_ANNOTATORS, "Training with annotator_column finds the latents by itself")
        if self.method == "vanilla":
            self._refuse(("tune", "trusted", *["strength"] * bool(self.strength)), "The vanilla method has no stage 1")
        if self.method == "paper":
            self._refuse(("rewrites", "trusted"), "The paper's recipe uses no edits")

    @property
    def needs_stage_one(self) -> bool:
        return self.method == "paper" or (self.tunes_backbone and not self.keep_architecture)

    def check_there_is_a_bias(self) -> None:
        (surrogates, is_auto), has_rewrites = parse_request(self.specs), self.rewrites is not None
        if self.needs_stage_one and not is_auto and not any(each.is_measurable for each in surrogates):
            subject = "Rewrites have" if has_rewrites else f"{surrogates[0].name.partition(':')[0].capitalize()} has"
            raise InputError(
                f"{subject} no value for stage 1 to remove. Add a surrogate such as length, or use debias."
            )

    def _refuse(self, names: tuple[str, ...], reason: str) -> None:
        for name in names:
            default, value = getattr(TrainOptions, name), getattr(self, name)
            if value is not None if default is None else value != default:
                raise InputError(f"{reason}, so it takes no {name}.")
