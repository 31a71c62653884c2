"""Which biases `debias` removes, and which it holds where they are, so that removing one does not feed another."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from card_hf.auditing.discovery import Plan, approved_by, plan_for
from card_hf.biases.specs import BUILT_IN, FOUND, SurrogateSpec, parse_request, parse_surrogate
from card_hf.biases.surrogate import ColumnSurrogate, Surrogate
from card_hf.checkpoints.model_files import RECORD_FILE, read_json
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.preferences import Preferences
from card_hf.data.splits import sample_pairs
from card_hf.debiasing.last_layer import LastLayer
from card_hf.errors import InputError
from card_hf.evaluation.findings import NEGLIGIBLE
from card_hf.evaluation.measurement import Measurement
from card_hf.scoring.model_scorer import ModelScorer

PROBED_PAIRS = 300


def planned(
    specs: Sequence[SurrogateSpec], data: Preferences, layer: LastLayer, seed: int, *, learns: bool
) -> tuple[Plan, list[str]]:
    """Under `auto`, a suspect is removed only if edits show that the source pays for it. With notes."""
    plan = plan_for(specs, data, seed, rewards=layer.rewards_for, learns=learns)
    named = {each.name for each in parse_request(specs)[0]}
    others, notes = held_biases(layer.scorer, [*plan.removed, *plan.held])
    plan = replace(plan, held=[*plan.held, *others])
    if not plan.is_auto:
        return plan, notes

    suspects = [each for each in (*plan.removed, *plan.held) if each.name not in {*named, "length"}]
    sample = replace(data, train=sample_pairs(data.train, PROBED_PAIRS, seed), validation=(), unlabeled=())
    corpus = build_corpus(sample, [], Purpose.DEBIAS, seed, held=suspects)
    shown = Measurement(layer.rewards_for(corpus.examples), corpus).findings.biases
    approved = approved_by(data.trusted).difference(plan.found)
    flagged = {name for name, bias in shown.items() if bias.is_flagged and bias.size >= NEGLIGIBLE}
    paid = [each for each in suspects if each.name in flagged - approved]
    removed = [*(each for each in plan.removed if each not in suspects), *paid]
    held = [each for each in (*plan.removed, *plan.held) if each not in removed and not each.name.startswith(FOUND)]
    return replace(plan, removed=removed, held=held, found=[each.name for each in paid]), notes


def held_biases(source: ModelScorer, named: Sequence[Surrogate]) -> tuple[list[Surrogate], list[str]]:
    """The built-in ones and those of the source's record, with a note on any that cannot be measured here."""
    path = source.checkpoint and source.checkpoint.own_file(RECORD_FILE)
    record = source.summary or (read_json(path) if path else {})
    settings, taken = record.get("settings", {}), {each.name for each in named}
    earlier = [*settings.get("held", ()), *(settings.get("surrogates", ()) if settings.get("strength") else ())]
    # The audit's verdict on length comes from its padding.
    specs = dict.fromkeys([*earlier, *("padding" if spec == "length" else spec for spec in BUILT_IN)])
    taken |= {"padding"} if "length" in {*taken, *specs} else set()
    held, lost = [], []
    # A record does not say which phrases were found, so they are found again if the data has them.
    for spec in (spec for spec in specs if spec not in taken and not spec.startswith(FOUND)):
        with suppress(InputError):
            if not isinstance(surrogate := parse_surrogate(spec), ColumnSurrogate):
                held.append(surrogate)
                continue
        lost.append(f"Warning: {spec} was removed from the source earlier. Give it again, or it may come back.")
    return held, lost
