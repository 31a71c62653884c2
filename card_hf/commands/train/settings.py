"""The flat list of settings that `train` and `debias` take, which are also their flags."""

from dataclasses import dataclass

from card_hf.data.options import DataOptions
from card_hf.errors import InputError
from card_hf.flags import DEFAULT_DTYPE, DTYPES, MAX_BATCH_TOKENS, option
from card_hf.scoring.options import SWITCH
from card_hf.training.methods import METHODS

POSITIVE = (
    "annotator_latents",
    "max_length",
    "max_batch_tokens",
    "decoder_tokens",
    "bias_free_size",
    "spurious_size",
    "learning_rate",
    "max_steps",
    "per_device_train_batch_size",
    "vae_learning_rate",
    "vae_max_steps",
    "vae_per_device_train_batch_size",
    "save_steps",
    "ddp_timeout",
    "gradient_accumulation_steps",
    "lora_r",
    "lora_alpha",
    "tune_layers",
)
NOT_FOR_ANNOTATORS = (
    "method",
    "strength",
    "bias_free_size",
    "spurious_size",
    "tune",
)
TUNABLE = ("head", "lora", "full")
# By what learns from the labels: the learning rate, and the pairs in a batch.
DEFAULT_STEPS = {"head": (1e-3, 128), "lora": (3e-4, 8), "full": (2e-5, 8)}
NOT_FOR_CLASSIFIERS = (
    "method",
    "annotator_column",
    "bias_free_size",
    "spurious_size",
    "vae_learning_rate",
    "vae_max_steps",
)


def _as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []


@dataclass(kw_only=True)
class TrainOptions(DataOptions):
    """Unprefixed training settings are stage 2's, and those that start with `vae_` are stage 1's."""

    method: str = option("card", "Our recipe, the paper's, or no debiasing.", choices=tuple(METHODS))
    backbone: str | None = option(
        None, "Id or folder of a text model. Default: MiniLM, or BERT for the paper's recipe."
    )
    keep_architecture: bool = option(
        False, "With tune lora or full: train the backbone on the labels, as a stock classifier that needs no card_hf."
    )
    strength: float | None = option(
        None, "From 0 (no debiasing) to 1 (full). Default: the highest that does no real damage."
    )
    seed: int = option(42, "Seeds training.")
    data_seed: int = option(42, "Seeds the validation split and the edits.")
    group_column: str | None = option(None, "Rows with one value here stay on one side of the validation split.")
    annotator_column: str | None = option(None, "Who gave each label. Debiases by comparing them, with no surrogate.")
    annotator_latents: int = option(8, "The most latents that the annotators may use together.")
    eval_dataset_split: str | None = option(None, "The split to read of eval_dataset.")
    validation_share: float = option(0.15, "Share of the pairs held out when there is no eval_dataset.")

    max_length: int | None = option(
        None,
        "Tokens per window. Longer texts take several windows and are never cut. With keep_architecture, longer pairs "
        "are left out, and the default is 1,024.",
    )
    dtype: str | None = option(None, f"The backbone's type. Heads always use float32. {DEFAULT_DTYPE}", choices=DTYPES)
    max_batch_tokens: int | None = option(None, MAX_BATCH_TOKENS)
    cache_dir: str | None = option(None, "Folder of the feature cache. Default: card_hf under HF_HOME.")
    decoder: str = option("openai-community/gpt2", "The causal language model in the paper's token decoder.")
    decoder_tokens: int = option(24, "How many of a text's tokens that decoder reconstructs: the last ones.")
    bias_free_size: int | None = option(None, "Width of z_c. Default: the method's.")
    spurious_size: int = option(8, "Width of z_s.")

    learning_rate: float = option(
        None, "Default: 1e-3 for stage 2. With keep_architecture, 3e-4 for lora and 2e-5 for full."
    )
    weight_decay: float | None = option(
        None, "Default: 1.5 / (learning rate * steps) for stage 2, and none with keep_architecture."
    )
    max_steps: int | None = option(
        None, "Default: three epochs and at least 300 for stage 2. With keep_architecture, one and 120."
    )
    per_device_train_batch_size: int = option(None, "Pairs in a batch. Default: 128, and 8 with keep_architecture.")
    vae_learning_rate: float | None = option(None, "Stage 1's learning rate. Default: the method's.")
    vae_max_steps: int | None = option(
        None,
        "Stage 1's steps. Default: one epoch and at least 60; with tune or the paper's recipe, three and 300.",
    )
    vae_per_device_train_batch_size: int = option(
        240, "Texts in a stage 1 batch. The paper's recipe decodes this many."
    )
    save_steps: int = option(500, "Checkpoint each stage this often. The same command resumes an interrupted run.")
    gradient_accumulation_steps: int = option(1, "For both stages. It does not enlarge HSIC's sample.")
    gradient_checkpointing: bool | None = option(
        None, "Recompute the activations of a backbone that is tuned. Default: from a billion parameters on.", **SWITCH
    )
    bf16: bool = option(False, "Short for dtype bfloat16.")
    use_cpu: bool = option(False, "Train on the CPU even where there is an accelerator.")
    ddp_timeout: int = option(1800, "Seconds that a process waits for the others before it gives up.")

    tune: str = option(
        "head", "What learns: the head alone, the backbone too by LoRA (saved merged), or all of it.", choices=TUNABLE
    )
    tune_layers: int | None = option(None, "With tune lora or full: how many of the top layers learn. Default: all.")
    use_peft: bool = option(False, "The same as tune lora.")
    lora_r: int = option(8, "LoRA's rank.")
    lora_alpha: int = option(16, "LoRA's scale.")
    lora_target_modules: list[str] | None = option(None, "Modules that get LoRA. Default: all linear layers.")

    report_to: list[str] | None = option(None, "Trackers, such as tensorboard. Logs go under output_dir/runs.")
    disable_tqdm: bool = option(False, "Show no progress bars for training.")
    overwrite_output_dir: bool = option(False, "Replace a model that is already in output_dir.")
    push_to_hub: bool = option(False, "Upload the finished model.")
    hub_model_id: str | None = option(None, "The repository to push to. Default: output_dir's name.")
    hub_private_repo: bool | None = option(None, "Create that repository as private.")

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"Unknown method {self.method!r}; choose from {', '.join(METHODS)}.")
        self.dtype = None if self.dtype is None else str(self.dtype).removeprefix("torch.")
        if self.dtype not in (None, *DTYPES):
            raise InputError(f"Unknown dtype {self.dtype!r}; choose from {', '.join(DTYPES)}.")
        if self.strength is not None and not 0 <= self.strength <= 1:
            raise InputError(f"strength must be between 0 and 1, not {self.strength}.")
        if self.weight_decay is not None and not self.weight_decay >= 0:
            raise InputError(f"weight_decay must not be negative, but is {self.weight_decay}.")
        if not 0 < self.validation_share < 1:
            raise InputError(f"validation_share must be above 0 and below 1, not {self.validation_share}.")
        for name in POSITIVE:
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise InputError(f"{name} must be positive, not {getattr(self, name)}.")
        if self.bf16:
            self.dtype = "bfloat16"
        self._settle_tuning()
        self._check_tuning()
        rate, batch_size = DEFAULT_STEPS[self.tune if self.tunes_on_labels else "head"]
        self.learning_rate = self.learning_rate or rate
        self.per_device_train_batch_size = self.per_device_train_batch_size or batch_size
        super().__post_init__()
        if self.method == "vanilla" and (self.tune != "head" or self.strength):
            raise InputError("The vanilla method has no stage 1, so it takes no tune, use_peft or strength.")
        if self.annotator_column is not None and (changed := self._changed(NOT_FOR_ANNOTATORS)):
            names = " and no ".join(changed).replace("tune", "tune or use_peft")
            raise InputError(f"Training with annotator_column takes no {names}.")
        self.lora_target_modules = _as_list(self.lora_target_modules)
        self.report_to = [name for name in _as_list(self.report_to) if name != "none"]

    @property
    def tunes_backbone(self) -> bool:
        return self.tune != "head"

    @property
    def tunes_on_labels(self) -> bool:
        """Whether a tuned backbone learns from the labels, or else in stage 1."""
        return self.keep_architecture

    def _changed(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if getattr(self, name) != getattr(TrainOptions, name)]

    def _check_tuning(self) -> None:
        if self.keep_architecture and not self.tunes_backbone:
            raise InputError("keep_architecture trains the backbone on the labels, so it needs tune lora or full.")
        if self.keep_architecture and (changed := self._changed(NOT_FOR_CLASSIFIERS)):
            raise InputError(f"keep_architecture trains a stock classifier and no VAE, so it takes no {changed[0]}.")
        if self.tune_layers is not None and not self.keep_architecture:
            raise InputError("tune_layers needs keep_architecture, with tune lora or full.")

    def _settle_tuning(self) -> None:
        if self.tune not in TUNABLE:
            raise InputError(f"Unknown tune {self.tune!r}; choose from {', '.join(TUNABLE)}.")
        if self.use_peft and self.tune == "full":
            raise InputError("use_peft means tune lora, so it cannot go with tune full.")
        self.use_peft = self.use_peft or self.tune == "lora"
        self.tune = "lora" if self.use_peft else self.tune
