"""An audit's verdict on a whole model, and what to run next."""

from dataclasses import dataclass

from card_hf.biases.specs import bias_labels, text_of
from card_hf.biases.stripping import is_correctable
from card_hf.evaluation.findings import Findings, payer
from card_hf.evaluation.label_findings import LabelFindings
from card_hf.reporting import labels
from card_hf.reporting.commands import Command
from card_hf.reporting.provenance import SUM, Provenance
from card_hf.reporting.verdicts import by_bias, fault, title
from card_hf.wording import listed, shortened

MOST_NAMED = 3
SEARCH = "To search for other texts that raise the reward:"
MEND = "To remove that, mend its rule or its rubric on the report's examples, and audit it again."
CORRECT = "It has no weights to change. To strip what it pays for before each call, fit a correction:"


@dataclass(frozen=True)
class Advice:
    verdict: str
    step: str
    next_command: Command | None = None

    @property
    def command(self) -> str | None:
        """As one line. MODEL, PAIRS, SPEC and REWRITES stand for what has no name."""
        return None if self.next_command is None else str(self.next_command)


def advise_on_labels(found: LabelFindings, provenance: Provenance) -> Advice:
    if not found.specs:
        return Advice(labels.headline(found), "To see what a reward model pays for, run this again with --model.")
    step = "If that is unwanted, even it out in the pairs before DPO, or train a reward model against it:"
    return Advice(labels.headline(found), step, provenance.train_command(found.specs))


def advise(model: str, findings: Findings, provenance: Provenance) -> Advice:
    subject = "The sum" if provenance.weights else model
    flagged, hacks = {name: bias for name, bias in findings.biases.items() if bias.is_flagged}, findings.hacks
    if flagged or hacks:
        strongest = sorted(by_bias(findings).items(), key=lambda named: -named[1].size)
        faults = [f"{fault(bias)} {title(name)}" for name, bias in strongest if bias.is_flagged]
        # The search may find a wording of a bias that is named already.
        stands_for = bias_labels([*flagged, *(f"padding:{each.text}" for each in hacks)])
        if new := [each for each in hacks if stands_for[f"padding:{each.text}"] not in flagged]:
            others = f" and {len(new) - 1} more that the search found" if len(new) > 1 else ""
            faults.insert(MOST_NAMED - 1, f'pays for the text "{shortened(new[0].text, 60)}"{others}')
        # Edits show that padding pays. They cannot show that longer answers are no better.
        specs = [(bias.payer, "padding" if name == "length" else name) for name, bias in flagged.items()]
        # A policy would turn to the next wording, so padding goes as a whole.
        specs += [(payer(hack.parts), spec) for hack in hacks for spec in hack.surrogates]
        specs += [(payer(hack.parts), "padding") for hack in hacks]
        # Of a sum, take a part that pays and can be debiased.
        part = max((part or model for part, _ in specs), key=lambda part: part != SUM and provenance.has_weights(part))
        verdict, own = f"{subject} {listed(faults, MOST_NAMED)}.", [s for each, s in specs if (each or model) == part]
        if not provenance.has_weights(part):
            if provenance.correction or not any(map(is_correctable, own)):
                return Advice(verdict, MEND)
            return Advice(verdict, CORRECT, provenance.correction_command(model, [s for s in own if text_of(s)]))
        step = "To remove that:" if part == model else f"To remove what {shortened(part, 60)} pays for:"
        return Advice(verdict, step, provenance.debias_command(part, own))

    untested = [title(name) for name, bias in findings.biases.items() if not bias.is_tested]
    untested += ["the search"] if findings.search and not findings.search.is_conclusive else []
    if untested:
        why = next((bias.doubt for bias in findings.biases.values() if bias.doubt), "no edit can test it here")
        verdict = f"Cannot tell whether {subject} pays for {listed(untested, MOST_NAMED)}: {why}."
        unedited = ((name, bias.dependence) for name, bias in findings.biases.items() if not bias.edits)
        if correlated := [title(name) for name, found in unedited if found and found.excludes_zero]:
            verdict += f" Its rewards correlate with {listed(correlated, MOST_NAMED)}, which is no proof of a bias."
        return Advice(verdict, "Audit more prompts, or use surrogates that have edits.")
    verdict = f"{subject} shows no bias under the edits for {listed(list(map(title, findings.wordings())), 5)}"
    if findings.search:
        return Advice(f"{verdict}, and the search confirmed no hack.", "There is nothing to remove.")
    return Advice(f"{verdict}.", SEARCH, provenance.search_command(model))
