"""How `train` and `debias` end: an audit of held-out pairs, its verdict, and the saved model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from accelerate import PartialState

from card_hf.auditing.discovery import Plan
from card_hf.auditing.examination import Examination
from card_hf.biases.specs import FOUND
from card_hf.commands.job import Job
from card_hf.commands.labelling import write_to_label
from card_hf.corpus.corpus import Corpus
from card_hf.data.preferences import Preferences
from card_hf.evaluation.intervals import FEWEST_GROUPS, Array
from card_hf.flags import note
from card_hf.reporting.advice import SEARCH
from card_hf.reporting.model_card import results_of
from card_hf.reporting.provenance import Provenance, reading_flags
from card_hf.reporting.published import published
from card_hf.reporting.summary import Summary
from card_hf.scoring.loading import name_of
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.training.verdict import held_out_audit
from card_hf.wording import counted, wrapped

MOST_EDITED_PAIRS = 500
IN_TURN = "The validation pairs have too few groups, so all pairs were judged, each by a correction fitted without it."
TUNE_INSTEAD = "To let the backbone learn too, run debias on the result with --tune lora."


def verdict_audit(job: Job, data: Preferences, plan: Plan, corpus: Corpus, *, can_fold: bool = False) -> Examination:
    """The audit that gives the verdict. It takes all pairs if it must and each can be held out in its turn."""
    in_turn = can_fold and corpus.validation_groups < FEWEST_GROUPS and not data.has_own_validation
    examination = held_out_audit(data, plan, job.options.data_seed, MOST_EDITED_PAIRS, in_turn=in_turn)
    if (groups := len(examination.corpus.pair_groups.unique())) < FEWEST_GROUPS:
        _tell(
            f"Warning: the held-out pairs have {counted(groups, 'group')} and a verdict needs {FEWEST_GROUPS}, "
            'so it will be "cannot tell". Give more groups, a larger --validation_share or an --eval_dataset.'
        )
    return examination


def conclude(
    job: Job,
    scorer: ModelScorer,
    data: Preferences,
    corpus: Corpus,
    examination: Examination,
    plan: Plan,
    *,
    settings: dict[str, Any],
    rewards: Sequence[Array] = (),
    notes: Sequence[str] = (),
    counts: Mapping[str, int] | None = None,
    **fields: Any,
) -> Summary:
    """Summarise what `examination` found, and save and push the model. `fields` are those of the `Summary`.

    With `rewards` for all of `corpus`, before and after, the pairs to label come from there and not the examination.
    """
    folder, (*others, result) = name_of(job.destination.directory), examination.measurements
    # Beside pairs, response_column is for the unlabelled text.
    flags = reading_flags(job.options) | ({} if job.sources["unlabeled"] is None else {"response_column": None})
    flags |= {"trust_remote_code": True} if getattr(job.options, "trust_remote_code", False) else {}
    sources, baseline = {result: folder} if folder else {}, next(iter(others), None)
    run = Provenance.of(data, job.options.data_seed, flags=flags, sources=sources, output_dir=folder, baseline=baseline)
    notes = [*notes, *data.notes, *[IN_TURN] * bool(examination.corpus.train)]
    sizes = {"training pairs": len(corpus.train), "validation pairs": len(corpus.validation)}
    counts = {**sizes, "distinct texts": len(corpus.examples), **(counts or {})}
    names = [each.name for each in corpus.biases if each.name not in corpus.held]
    settings = {"surrogates": names} | plan.settings(len(data.trusted)) | settings
    summary = Summary(report=examination.report(notes, run), settings=settings, counts=counts, notes=notes, **fields)
    examined = [each.rewards for each in examination.measurements.values()]
    to_label = write_to_label(job.options.to_label, corpus if rewards else examination.corpus, rewards or examined)

    public = published(summary)
    scorer.record({"settings": public.settings, "results": results_of(public)})
    job.destination.publish(scorer, public.report)
    summary = replace(summary, next_step=to_label or _next_step(job, summary, result))
    # The saved report has no notes, so those that do not fit on the screen come before it.
    screen = str(summary)
    _tell(*(each for each in notes if "\n".join(wrapped(each)) not in screen))
    return summary


def _next_step(job: Job, summary: Summary, result: str) -> list[str]:
    """Correct the result again if a bias is left, and else search it for hacks."""
    run, options = summary.report.provenance, job.options
    left = [name.removeprefix(FOUND) for each in summary.outcomes if each.is_left for name in each.wordings]
    if summary.settings.get("annotator_column"):
        return []
    if not left or summary.settings.get("method") == "vanilla":
        return run.search_command(result).lines(SEARCH)
    flags = {flag: name_of(data) or "PAIRS" for flag, data in job.sources.items() if data is not None}
    command = partial(run.debias_command, result, left, **flags, eval_dataset_split=options.eval_dataset_split)
    if options.keep_architecture and summary.source is None:
        return command().lines("To remove the rest from its last layer:")
    if options.tunes_backbone:
        return []
    return command(tune="lora").lines("To let the backbone learn too:") or [TUNE_INSTEAD]


def _tell(*sentences: str) -> None:
    if sentences and PartialState().is_main_process:
        note(*sentences)
