"""The steps that `train` and `debias` share: starting, reading the data, and publishing the result with its verdict."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import PartialState

from card_hf.auditing.advice import debias_command
from card_hf.auditing.examination import Examination
from card_hf.auditing.provenance import Provenance, digest_of, reading_flags
from card_hf.auditing.report import AuditReport
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import BUILT_IN, columns_of, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.corpus.corpus import Corpus
from card_hf.data.files import DataSource
from card_hf.data.preferences import Preferences, read_preferences
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.evaluation.outcomes import Status
from card_hf.evaluation.summary import Summary
from card_hf.jobs.destination import Destination
from card_hf.options.stages import RunSettings
from card_hf.options.train import TrainOptions
from card_hf.scoring.loading import name_of
from card_hf.scoring.model_scorer import SaveableScorer
from card_hf.training.runs import join_processes, without_hub_kernels
from card_hf.training.sharding import check_launch_config
from card_hf.wording import counted, wrapped

MOST_EDITED_PAIRS = 500
RECORDED = ("method", "seed", "data_seed", "dtype", "tune", "use_peft", "learning_rate", "per_device_train_batch_size")
# What a summary or a report calls a result that no VAE had a part in. Its key is "card" all the same.
WITHOUT_VAE = {"card": "debiased"}
HELD_OUT = "These are validation pairs, which also helped to choose the model."
IN_TURN = "The validation pairs have too few groups, so all pairs were judged, each by a correction fitted without it."
TUNE_INSTEAD = "To let the backbone learn too, run debias on the result with --tune lora."
ONE_GROUP = "The held-out pairs are all in one group, such as one prompt, so the figures say nothing about others."


@dataclass(frozen=True)
class Job:
    run: RunSettings
    device: torch.device
    destination: Destination
    sources: Mapping[str, DataSource | None]  # by flag: dataset, eval_dataset, unlabeled and rewrites

    @property
    def options(self) -> Any:
        return self.run.options

    def read(self, surrogates: Sequence[Surrogate], *, needs_labels: bool) -> Preferences:
        dataset, evaluation, unlabeled, rewrites = self.sources.values()
        assert dataset is not None
        return read_preferences(
            dataset,
            evaluation,
            unlabeled,
            self.options,
            needs_labels=needs_labels,
            reserved=columns_of(surrogates),
            rewrites=rewrites,
        )

    def examination(
        self, data: Preferences, corpus: Corpus, surrogates: Sequence[Surrogate], *, can_fold: bool = False
    ) -> Examination:
        """The audit that gives the verdict. It takes all pairs if it must and each can be held out in its turn."""
        in_turn = can_fold and corpus.validation_groups < FEWEST_GROUPS and not data.has_own_validation
        rewrites = [*data.rewrites, *data.held_out_rewrites] if in_turn else data.held_out_rewrites
        judged = replace(data, train=data.train if in_turn else (), unlabeled=())
        surrogates = with_rewrites(surrogates, rewrites) or parse_surrogates(BUILT_IN)
        held = [each for each in corpus.biases if each.name in corpus.held]
        examination = Examination(judged, surrogates, self.options.data_seed, held=held, most_edited=MOST_EDITED_PAIRS)
        if (groups := len(examination.corpus.pair_groups.unique())) < FEWEST_GROUPS and PartialState().is_main_process:
            warning = (
                f"Warning: the held-out pairs have {counted(groups, 'group')} and a verdict needs {FEWEST_GROUPS}, "
                'so it will be "cannot tell". Give more groups, a larger --validation_share or an --eval_dataset.'
            )
            print(*wrapped(warning), sep="\n", file=sys.stderr)
        return examination

    def recorded(self, dtype: torch.dtype) -> dict[str, Any]:
        """The settings for the summary and the model card."""
        return {name: getattr(self.options, name) for name in RECORDED} | {"dtype": str(dtype).removeprefix("torch.")}

    def conclude(
        self, scorer: SaveableScorer, data: Preferences, corpus: Corpus, examination: Examination, **fields: Any
    ) -> tuple[Summary, AuditReport]:
        """Summarise what `examination` found, and save and push the model. `fields` are those of the `Summary`."""
        judged, folder, result = examination.corpus, name_of(self.run.directory), list(examination.findings)[-1]
        # Beside pairs, response_column is for the unlabelled text.
        for_responses = {"response_column": None} if self.sources["unlabeled"] is not None else {}
        provenance = Provenance(
            self.options.data_seed,
            data.name,
            digest_of(data.validation),
            data.layout,
            reading_flags(self.options, of_model=False) | for_responses,
            sources={result: folder} if folder else {},
            output_dir=folder,
            has_labels=data.has_labels,
        )
        notes = [IN_TURN if judged.train else HELD_OUT, *data.notes]
        report = examination.report(notes, provenance, subjects=[result], labels=fields.get("labels", {}))
        counts = {"training pairs": len(corpus.train), "validation pairs": len(corpus.validation)}
        summary = Summary(
            findings=report.models,
            counts=counts | {"distinct texts": len(corpus.examples)} | fields.pop("counts", {}),
            notes=[*fields.pop("notes"), *data.notes, *[IN_TURN] * bool(judged.train)],
            has_labels=data.has_labels,
            caveat=ONE_GROUP if len(judged.pair_groups.unique()) == 1 else None,
            layout=data.layout,
            folder=folder,
            **fields,
        )
        scorer.record(summary.for_config() | {"verdicts": report.verdicts()})
        self.destination.publish(scorer, report)
        return replace(summary, next_step=self._next_step(summary, provenance, result)), report

    def _next_step(self, summary: Summary, provenance: Provenance, result: str) -> list[str]:
        """Tune the backbone if a bias is left, and else search the result for hacks."""
        left = [
            each.name
            for each in summary.outcomes
            if each.status is Status.GREW or (each.status is Status.REMAINS and not each.is_held)
        ]
        more: dict[str, Any] = {"trust_remote_code": True} if getattr(self.options, "trust_remote_code", False) else {}
        if left and "surrogates" in summary.settings and self.options.method != "vanilla":
            is_classifier = self.options.keep_architecture and summary.source is None
            if self.options.tunes_backbone and not is_classifier:
                return []
            more |= {flag: name_of(data) or "PAIRS" for flag, data in self.sources.items() if data is not None}
            more |= {"eval_dataset_split": self.options.eval_dataset_split}
            given = {flag: value for flag, value in more.items() if value is not None}
            if is_classifier:
                lines = debias_command(result, left, provenance, **given).lines(None)
                return ["To correct its last layer for what is left:", *lines] if lines else []
            lines = debias_command(result, left, provenance, **given, tune="lora").lines(None)
            return ["To let the backbone learn too:", *lines] if lines else [TUNE_INSTEAD]
        if "annotator_column" in summary.settings:
            return []
        lines = provenance.command("audit", result, **more, search=True, output_dir="search").lines(None)
        return ["To look for hacks that nobody named:", *lines] if lines else []


@contextmanager
def started(
    options: TrainOptions, output_dir: str | os.PathLike[str] | None, **sources: DataSource | None
) -> Iterator[Job]:
    """Join the other processes, and hold the output folder for the length of the job."""
    run = RunSettings.of(options, output_dir)
    check_launch_config(tunes_backbone=options.tunes_backbone)
    device = join_processes(options.use_cpu, options.ddp_timeout)
    destination = Destination(run.output)
    with destination.claimed(), without_hub_kernels():
        yield Job(run, device, destination, sources)
