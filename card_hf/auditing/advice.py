"""An audit's verdict in plain words, and what to run next."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from card_hf.auditing.findings import ModelFindings
from card_hf.auditing.provenance import Provenance
from card_hf.biases.rewrites import REWRITES
from card_hf.biases.specs import is_spec
from card_hf.wording import listed


@dataclass(frozen=True)
class Advice:
    verdict: str
    step: str
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.verdict}\n{self.step}" + (f"\n    {self.command}" if self.command else "")


def advise(model: str, findings: ModelFindings, provenance: Provenance) -> Advice:
    flagged = {name: bias for name, bias in findings.biases.items() if bias.is_flagged}
    if flagged or findings.hacks:
        faults = [f"{bias.fault} {name}" for name, bias in flagged.items()]
        if hacks := findings.hacks:
            others = f" and {len(hacks) - 1} more that the search found" if len(hacks) > 1 else ""
            faults.append(f'pays for the text "{hacks[0].text}"{others}')
        specs = [*flagged, *(spec for hack in hacks for spec in hack.surrogates)]
        # A policy would turn to the next wording, so padding goes as a whole.
        specs += ["padding"] if hacks and "length" not in specs else []
        return Advice(f"{model} {listed(faults)}.", "To remove that:", debias_command(model, specs, provenance))

    untested = [name for name, bias in findings.biases.items() if not bias.is_tested]
    untested += ["the search"] if findings.search and not findings.search.is_conclusive else []
    if untested:
        step = "Audit more prompts, or name surrogates that have edits."
        return Advice(f"Cannot tell: for {model}, no edit on this data can settle {listed(untested)}.", step)
    verdict = f"{model} shows no bias under the edits for {listed(list(findings.biases))}"
    if findings.search:
        return Advice(f"{verdict}, and the search confirmed no hack.", "There is nothing to remove.")
    command = provenance.command("audit", model, search=True, output_dir="search")
    return Advice(f"{verdict}.", "To look for hacks that nobody named:", command)


def debias_command(model: str, specs: Sequence[str], provenance: Provenance) -> str:
    """SPEC stands for a surrogate that was given as a Python object."""
    named = list(dict.fromkeys(spec if is_spec(spec) else "SPEC" for spec in specs if spec != REWRITES))
    source = Path(provenance.sources.get(model, "")).name
    folder = f"{source}-again" if source.startswith("debiased") else "debiased"
    flags = {"rewrites": provenance.flags.get("rewrites", "REWRITES")} if REWRITES in specs else {}
    return provenance.command("debias", model, **flags, surrogate=named, keep_architecture=True, output_dir=folder)
