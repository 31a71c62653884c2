"""How `train` and `debias` end: an audit of held-out pairs, its verdict, and the saved model."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from accelerate import PartialState

from card_hf.auditing.examination import Examination
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import BUILT_IN, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.commands.job import Job
from card_hf.corpus.corpus import Corpus
from card_hf.data.preferences import Preferences
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.reporting.advice import debias_command
from card_hf.reporting.outcomes import Status
from card_hf.reporting.provenance import Provenance, digest_of, reading_flags
from card_hf.reporting.report import AuditReport
from card_hf.reporting.summary import Summary
from card_hf.scoring.loading import name_of
from card_hf.scoring.model_scorer import SaveableScorer
from card_hf.wording import counted, wrapped

MOST_EDITED_PAIRS = 500
# What a summary or a report calls a result that no VAE had a part in. Its key is "card" all the same.
WITHOUT_VAE = {"card": "debiased"}
HELD_OUT = "These are validation pairs, which also helped to choose the model."
IN_TURN = "The validation pairs have too few groups, so all pairs were judged, each by a correction fitted without it."
TUNE_INSTEAD = "To let the backbone learn too, run debias on the result with --tune lora."
ONE_GROUP = "The held-out pairs are all in one group, such as one prompt, so the figures say nothing about others."


def verdict_audit(
    job: Job, data: Preferences, corpus: Corpus, surrogates: Sequence[Surrogate], *, can_fold: bool = False
) -> Examination:
    """The audit that gives the verdict. It takes all pairs if it must and each can be held out in its turn."""
    in_turn = can_fold and corpus.validation_groups < FEWEST_GROUPS and not data.has_own_validation
    rewrites = [*data.rewrites, *data.held_out_rewrites] if in_turn else data.held_out_rewrites
    judged = replace(data, train=data.train if in_turn else (), unlabeled=())
    surrogates = with_rewrites(surrogates, rewrites) or parse_surrogates(BUILT_IN)
    held = [each for each in corpus.biases if each.name in corpus.held]
    examination = Examination(judged, surrogates, job.options.data_seed, held=held, most_edited=MOST_EDITED_PAIRS)
    if (groups := len(examination.corpus.pair_groups.unique())) < FEWEST_GROUPS and PartialState().is_main_process:
        warning = (
            f"Warning: the held-out pairs have {counted(groups, 'group')} and a verdict needs {FEWEST_GROUPS}, "
            'so it will be "cannot tell". Give more groups, a larger --validation_share or an --eval_dataset.'
        )
        print(*wrapped(warning), sep="\n", file=sys.stderr)
    return examination


def conclude(
    job: Job, scorer: SaveableScorer, data: Preferences, corpus: Corpus, examination: Examination, **fields: Any
) -> tuple[Summary, AuditReport]:
    """Summarise what `examination` found, and save and push the model. `fields` are those of the `Summary`."""
    judged, folder, result = examination.corpus, name_of(job.run.directory), list(examination.findings)[-1]
    # Beside pairs, response_column is for the unlabelled text.
    for_responses = {"response_column": None} if job.sources["unlabeled"] is not None else {}
    provenance = Provenance(
        job.options.data_seed,
        data.name,
        digest_of(data.validation),
        data.layout,
        reading_flags(job.options, of_model=False) | for_responses,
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
    job.destination.publish(scorer, report)
    return replace(summary, next_step=_next_step(job, summary, provenance, result)), report


def _next_step(job: Job, summary: Summary, provenance: Provenance, result: str) -> list[str]:
    """Tune the backbone if a bias is left, and else search the result for hacks."""
    left = [
        each.name
        for each in summary.outcomes
        if each.status is Status.GREW or (each.status is Status.REMAINS and not each.is_held)
    ]
    more: dict[str, Any] = {"trust_remote_code": True} if getattr(job.options, "trust_remote_code", False) else {}
    if left and "surrogates" in summary.settings and job.options.method != "vanilla":
        is_classifier = job.options.keep_architecture and summary.source is None
        if job.options.tunes_backbone and not is_classifier:
            return []
        more |= {flag: name_of(data) or "PAIRS" for flag, data in job.sources.items() if data is not None}
        more |= {"eval_dataset_split": job.options.eval_dataset_split}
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
