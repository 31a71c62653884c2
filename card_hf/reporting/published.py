"""The form in which a result goes into a model's folder, which anyone may come to read.

Numbers pass. A string passes only if it is known to be ours, so a field or a setting that is added later is safe too.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from typing import Any

from card_hf.biases.rewrites import REWRITES
from card_hf.biases.specs import FOUND, NAMED, is_spec
from card_hf.evaluation.findings import Case, Quote
from card_hf.evaluation.metrics import ABOVE, HIGHER, LOWER, SAME, UP_TO
from card_hf.evaluation.selection import LENGTH, RATING
from card_hf.evaluation.swaps import SIDES
from card_hf.reporting.provenance import Provenance
from card_hf.reporting.summary import Summary

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
PLAIN_NAME = re.compile(r"[\w <>()-]+")
NAMING = ("surrogates", "held", "found")
# The settings whose values are words of ours, or the names of a model's layers.
WORDS = ("method", "dtype", "tune", "version", "rewrite_kind", "pooling", "encoder_type", "lora_target_modules")


def hub_id_of(name: str) -> str | None:
    """None for a local path or a URL."""
    return name if HUB_ID.fullmatch(name) and not os.path.exists(name) else None


def public_record(record: Mapping[str, Any] | None) -> dict[str, Any]:
    """What a saved model keeps of its training: its "settings", and the "results" that `model_card.results_of` gave."""
    settings = dict((record or {}).get("settings", {}))
    names = public_names(name for key in NAMING for name in settings.get(key, ()))
    for key, value in settings.items():
        if key in NAMING:
            settings[key] = [names[name] for name in value]
        elif key not in WORDS and not all(isinstance(each, int | float | None) for each in _items(value)):
            settings[key] = "given"
    return {"settings": settings} | ({"results": record["results"]} if record and "results" in record else {})


def published(summary: Summary) -> Summary:
    """Without notes, paths or anything that was read from the data. Its examples keep the numbers of their rows."""
    report, run = summary.report, summary.report.provenance
    names = [*(name for key in NAMING for name in summary.settings.get(key, ())), *summary.after.biases, "length"]
    known = {word: word for word in _our_words(summary)} | public_names(names)
    withheld: dict[str, str] = {}

    def public(value: Any) -> Any:
        if isinstance(value, Enum | int | float | None):
            return value
        if isinstance(value, Case | Quote):
            blanks: dict[str, Any] = {name: "" for name, each in vars(value).items() if isinstance(each, str)}
            return replace(value, **blanks)
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{each.name: public(getattr(value, each.name)) for each in fields(value)})
        if isinstance(value, Mapping):
            return {public(key): public(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(public, value))
        return known[value] if value in known else withheld.setdefault(value, f"[withheld {len(withheld) + 1}]")

    report = public(replace(report, notes=[], provenance=Provenance(versions={}), is_published=True))
    run = Provenance(run.seed, data_sha256=run.data_sha256, has_labels=run.has_labels, baseline=public(run.baseline))
    return Summary(
        report=replace(report, provenance=run),
        settings=public_record({"settings": summary.settings})["settings"],
        counts=summary.counts,
        choice=public(summary.choice),
        costly_choice=public(summary.costly_choice),
        ruling=public(summary.ruling),
        source=summary.source and (hub_id_of(summary.source) or "a local model"),
        dependence=public(summary.dependence),
    )


def _items(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else [value]


def public_names(surrogates: Iterable[str]) -> dict[str, str]:
    """A surrogate keeps the name that the user typed, as a later `debias` holds it by that. A path goes, and so does
    a phrase that was found in the data.
    """
    names = {name: name for name in surrogates}
    files = [name for name in names if name.startswith("groups:") or not (is_spec(name) or PLAIN_NAME.fullmatch(name))]
    for number, name in enumerate(files, start=1):
        kind = "groups:FILE" if name.startswith("groups:") else f"{FOUND}phrase" if name.startswith(FOUND) else "custom"
        names[name] = kind + f" ({number})" * (len(files) > 1)
    return names


def _our_words(summary: Summary) -> Iterable[str]:
    """The edits of a user's own surrogate, and the groups in their file, may be named after the data."""
    yield from (*summary.report.models, *summary.report.input_formats.values())
    yield from (HIGHER, LOWER, SAME, ABOVE, UP_TO, *SIDES, LENGTH, RATING)
    for name, bias in (named for findings in summary.report.models.values() for named in findings.biases.items()):
        yield bias.blind_spot or ""
        if is_spec(name) or name == REWRITES:
            yield from (word for edit in bias.edits for word in (edit.name, edit.description))
        if name in NAMED and bias.groups:
            yield from bias.groups.shifts
