"""What each step of a job is told. Only this file reads the flat options for them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from card_hf.options.debias import DebiasOptions
from card_hf.options.flags import DatasetPart
from card_hf.options.methods import METHODS, Method
from card_hf.options.train import TrainOptions


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    columns: Mapping[str, str]
    part: DatasetPart
    eval_split: str | None
    group_column: str | None
    annotator_column: str | None
    validation_share: float
    seed: int
    rewrite_kind: str


@dataclass(frozen=True, kw_only=True)
class FeatureSettings:
    backbone: str
    dtype: str | None
    max_length: int | None
    layers: list[int] | None
    cache_dir: str | None
    decoder: str | None  # the token decoder's language model, where the method has one
    decoder_tokens: int


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """How any trainer runs."""

    output_dir: Path | None
    seed: int
    use_cpu: bool
    report_to: tuple[str, ...]
    disable_tqdm: bool
    gradient_accumulation_steps: int
    save_steps: int


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A trainer's pace. None stands for the stage's own default."""

    learning_rate: float | None
    max_steps: int | None
    batch_size: int


@dataclass(frozen=True, kw_only=True)
class TuningSettings:
    """How the backbone learns."""

    uses_lora: bool  # or else all of its weights
    lora_rank: int
    lora_alpha: int
    lora_targets: tuple[str, ...]
    gradient_checkpointing: bool


@dataclass(frozen=True, kw_only=True)
class StageOneSettings:
    run: RunSettings
    schedule: Schedule
    method: Method
    bias_free_size: int | None
    spurious_size: int
    tuning: TuningSettings | None  # None for a frozen backbone


@dataclass(frozen=True, kw_only=True)
class AnnotatorSettings:
    run: RunSettings
    schedule: Schedule
    most_latents: int


@dataclass(frozen=True, kw_only=True)
class StageTwoSettings:
    run: RunSettings
    schedule: Schedule
    weight_decay: float | None
    uses_offsets: bool


@dataclass(frozen=True, kw_only=True)
class StrengthSettings:
    """How `debias` settles its strength."""

    given: float | None
    max_accuracy_drop: float
    min_agreement: float | None


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    directory: Path | None
    overwrite: bool
    report_to: tuple[str, ...]
    push_to_hub: bool
    hub_model_id: str | None
    hub_private_repo: bool | None


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """Only a job holds this. It hands each step its own part."""

    data: DataSettings
    features: FeatureSettings
    stage_one: StageOneSettings
    annotators: AnnotatorSettings
    stage_two: StageTwoSettings
    output: OutputSettings
    recorded: Mapping[str, Any]  # for the summary and the model card


RECORDED = ("method", "seed", "data_seed", "dtype", "tune", "use_peft", "learning_rate", "per_device_train_batch_size")


def split_options(options: TrainOptions, output_dir: str | os.PathLike[str] | None = None) -> JobSettings:
    method, directory = METHODS[options.method], None if output_dir is None else Path(output_dir)
    run = RunSettings(
        output_dir=directory,
        seed=options.seed,
        use_cpu=options.use_cpu,
        report_to=tuple(options.report_to or ()),
        disable_tqdm=options.disable_tqdm,
        gradient_accumulation_steps=options.gradient_accumulation_steps,
        save_steps=options.save_steps,
    )
    first = Schedule(
        learning_rate=options.vae_learning_rate,
        max_steps=options.vae_max_steps,
        batch_size=options.vae_per_device_train_batch_size,
    )
    second = Schedule(
        learning_rate=options.learning_rate, max_steps=options.max_steps, batch_size=options.per_device_train_batch_size
    )
    tuning = TuningSettings(
        uses_lora=options.use_peft,
        lora_rank=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_targets=tuple(options.lora_target_modules or ()),
        gradient_checkpointing=options.gradient_checkpointing,
    )
    return JobSettings(
        data=DataSettings(
            columns=options.columns,
            part=options.dataset_part,
            eval_split=options.eval_dataset_split,
            group_column=options.group_column,
            annotator_column=options.annotator_column,
            validation_share=options.validation_share,
            seed=options.data_seed,
            rewrite_kind=options.rewrite_kind,
        ),
        features=FeatureSettings(
            backbone=str(options.backbone or method.backbone),
            dtype=options.dtype,
            max_length=options.max_length,
            layers=method.config.get("feature_layers"),
            cache_dir=options.cache_dir,
            decoder=options.decoder if method.decodes_tokens else None,
            decoder_tokens=options.decoder_tokens,
        ),
        stage_one=StageOneSettings(
            run=run,
            schedule=first,
            method=method,
            bias_free_size=options.bias_free_size,
            spurious_size=options.spurious_size,
            tuning=None if options.tune == "head" else tuning,
        ),
        annotators=AnnotatorSettings(run=run, schedule=first, most_latents=options.annotator_latents),
        stage_two=StageTwoSettings(
            run=run, schedule=second, weight_decay=options.weight_decay, uses_offsets=method.uses_offsets
        ),
        output=OutputSettings(
            directory=directory,
            overwrite=options.overwrite_output_dir,
            report_to=run.report_to,
            push_to_hub=options.push_to_hub,
            hub_model_id=options.hub_model_id,
            hub_private_repo=options.hub_private_repo,
        ),
        recorded={name: getattr(options, name) for name in RECORDED},
    )


def strength_settings(options: DebiasOptions) -> StrengthSettings:
    return StrengthSettings(
        given=options.strength, max_accuracy_drop=options.max_accuracy_drop, min_agreement=options.min_agreement
    )
