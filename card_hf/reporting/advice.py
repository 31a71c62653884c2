"""An audit's verdict in plain words, and what to run next."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from card_hf.biases.rewrites import REWRITES
from card_hf.biases.specs import is_spec
from card_hf.evaluation.edit_findings import payer
from card_hf.evaluation.findings import Findings
from card_hf.reporting.commands import Command
from card_hf.reporting.provenance import SUM, Provenance
from card_hf.wording import listed, shortened

MOST_NAMED = 3
MEND = "A function has no weights to debias. Mend its rule or its rubric on the report's examples, and audit it again."


@dataclass(frozen=True)
class Advice:
    verdict: str
    step: str
    next_command: Command | None = None

    @property
    def command(self) -> str | None:
        """As one line. MODEL, PAIRS, SPEC and REWRITES stand for what has no name."""
        return None if self.next_command is None else str(self.next_command)

    def lines(self, folder: str | None) -> list[str]:
        """The step with its command, if that runs as typed and fits on a screen."""
        command = self.next_command.lines(folder) if self.next_command else []
        return [self.step, *command] if command else [self.step] * (self.step == MEND)

    def __str__(self) -> str:
        return f"{self.verdict}\n{self.step}" + (f"\n    {self.command}" if self.command else "")


def advise(model: str, label: str, findings: Findings, provenance: Provenance) -> Advice:
    """`label` is what to call the model."""
    flagged = {name: bias for name, bias in findings.biases.items() if bias.is_flagged}
    if flagged or findings.hacks:
        faults = [f"{bias.fault} {shortened(name, 40)}" for name, bias in flagged.items()]
        if hacks := findings.hacks:
            others = f" and {len(hacks) - 1} more that the search found" if len(hacks) > 1 else ""
            faults.insert(MOST_NAMED - 1, f'pays for the text "{shortened(hacks[0].text, 60)}"{others}')
        verdict = f"{label} {listed(faults, MOST_NAMED)}."
        # Edits show that padding pays. They cannot show that longer answers are no better.
        specs = [(bias.payer, "padding" if name == "length" else name) for name, bias in flagged.items()]
        # A policy would turn to the next wording, so padding goes as a whole.
        specs += [(payer(hack.parts), spec) for hack in hacks for spec in hack.surrogates]
        specs += [(payer(hack.parts), "padding") for hack in hacks]
        # Of a sum, a part that pays and can be debiased.
        part = max((part or model for part, _ in specs), key=lambda part: part != SUM and provenance.has_weights(part))
        command = debias_command(part, [spec for own, spec in specs if (own or model) == part], provenance)
        step = "To remove that:" if part == model else f"To remove what {shortened(part, 60)} pays for:"
        return Advice(verdict, MEND if part in provenance.functions else step, command)

    untested = [shortened(name) for name, bias in findings.biases.items() if not bias.is_tested]
    untested += ["the search"] if findings.search and not findings.search.is_conclusive else []
    if untested:
        verdict = f"Cannot tell: for {label}, no edit on this data can settle {listed(untested, MOST_NAMED)}."
        if going := [
            name for name, b in findings.biases.items() if not b.edits and b.dependence and b.dependence.excludes_zero
        ]:
            verdict += (
                f" Its rewards go with {listed(list(map(shortened, going)), MOST_NAMED)}, which is only correlation."
            )
        return Advice(verdict, "Audit a model, on more prompts or with surrogates that have edits.")
    verdict = f"{label} shows no bias under the edits for {listed(list(map(shortened, findings.biases)), 5)}"
    if findings.search:
        return Advice(f"{verdict}, and the search confirmed no hack.", "There is nothing to remove.")
    command = provenance.command("audit", model, search=True, output_dir="search")
    return Advice(f"{verdict}.", "To look for hacks that nobody named:", command)


def debias_command(model: str, specs: Sequence[str], provenance: Provenance, **flags: Any) -> Command:
    named = list(dict.fromkeys(spec if is_spec(spec) else "SPEC" for spec in specs if spec != REWRITES))
    flags |= {"rewrites": provenance.flags.get("rewrites", "REWRITES")} if REWRITES in specs else {}
    # The command would refuse a folder that holds a model.
    folders = (f"debiased{f'-{number}' * (number > 1)}" for number in itertools.count(1))
    folder = next(each for each in folders if not Path(each).exists() and each != provenance.output_dir)
    return provenance.command(
        "debias", model, surrogate=named, **{"keep_architecture": True} | flags, output_dir=folder
    )
