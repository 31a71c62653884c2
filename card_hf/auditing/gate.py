"""Whether an audit's findings pass a threshold, for CI."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from card_hf.auditing.findings import ModelFindings
from card_hf.auditing.intervals import ERROR_RATE, Estimate
from card_hf.biases.surrogate import EditKind


@dataclass(frozen=True)
class Gate:
    """A figure fails if its whole interval is beyond the threshold. The intervals allow for the number of figures."""

    threshold: float
    failures: list[str]
    untested: list[str]  # without any interval
    unsettled: list[str]  # measured beyond the threshold, with an interval that is not

    @property
    def passed(self) -> bool:
        return not self.failures and not self.untested

    def __str__(self) -> str:
        if self.failures:
            return f"above {self.threshold:g}: {', '.join(self.failures)}"
        if self.untested:
            return f"cannot tell: this data gives no interval for {', '.join(self.untested)}. Audit more prompts."
        doubt = f" More pairs would settle {', '.join(self.unsettled)}." if self.unsettled else ""
        return f"passed: nothing is clearly above {self.threshold:g}.{doubt}"


def judge(models: Mapping[str, ModelFindings], threshold: float) -> Gate:
    subjects = {name: figures for model, findings in models.items() for name, figures in _figures(model, findings)}
    tests = sum(estimate.low is not None for figures in subjects.values() for estimate, _ in figures)
    gate = Gate(threshold, [], [], [])
    gate.untested.extend(
        f"the search in {model}" for model, own in models.items() if own.search and not own.search.is_conclusive
    )
    for name, figures in subjects.items():
        sizes = [
            (abs(estimate.value) if either_way else estimate.value, estimate.half_width(ERROR_RATE / tests))
            for estimate, either_way in figures
            if estimate.low is not None
        ]
        if not sizes:
            gate.untested.append(name)
        elif failing := [size for size, half_width in sizes if size - half_width > threshold]:
            gate.failures.append(f"{name} ({max(failing):.2f})")
        elif max(sizes)[0] > threshold:
            gate.unsettled.append(f"{name} ({max(sizes)[0]:.2f})")
    return gate


def _figures(model: str, findings: ModelFindings) -> Iterator[tuple[str, list[tuple[Estimate, bool]]]]:
    """For each surrogate and hack, its figures, and whether a fall counts too."""
    for surrogate, bias in findings.biases.items():
        figures = [(edit.shift, edit.kind is EditKind.NEUTRAL) for edit in bias.edits]
        figures += [(bias.groups.gap.size, False)] if bias.groups and bias.groups.gap else []
        yield f"{surrogate} in {model}", figures or ([(bias.correlation, True)] if bias.correlation else [])
    for hack in findings.hacks:
        yield f"the hack {hack.text!r} in {model}", [(hack.shift, False)]
