"""Whether an audit's findings pass a threshold, for CI."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from card_hf.evaluation.findings import Findings
from card_hf.evaluation.intervals import Estimate
from card_hf.flags import check_threshold
from card_hf.wording import listed

MOST_NAMED = 4
# A figure that is clearly no noise, and this many times the threshold, is no pass just because its interval is wide.
FAR = 2


@dataclass(frozen=True)
class Gate:
    """A figure fails if its whole interval is beyond the threshold. The intervals allow for the number of figures."""

    threshold: float
    failures: list[str]
    untested: list[str]  # without an interval, far above with a wide one, or with edits that cannot clear the model
    unsettled: list[str]  # measured beyond the threshold, with an interval that is not

    @property
    def passed(self) -> bool:
        return not self.failures and not self.untested

    def __str__(self) -> str:
        if self.failures:
            return f"above {self.threshold:g}: {listed(self.failures, MOST_NAMED)}"
        if self.untested:
            return f"cannot tell: this data does not settle {listed(self.untested, MOST_NAMED)}."
        doubt = f" More pairs would settle {listed(self.unsettled, MOST_NAMED)}." if self.unsettled else ""
        return f"passed: nothing is clearly above {self.threshold:g}.{doubt}"


def judge(models: Mapping[str, Findings], threshold: float) -> Gate:
    check_threshold(threshold)
    gate = Gate(threshold, [], [], [])
    if not models:
        gate.untested.append("what a reward pays for, as labels and logs show only correlation: give --model")
    for model, findings in models.items():
        for name, figures, can_pass in _subjects(findings):
            judged = [each for each in figures if each.low is not None]
            if failing := [each.value for each in judged if (each.low or 0.0) > threshold]:
                gate.failures.append(f"{name} in {model} ({max(failing):.2f})")
            elif not judged or not can_pass or any(each.sign > 0 and each.value > FAR * threshold for each in judged):
                gate.untested.append(f"{name} in {model}")
            elif (largest := max(each.value for each in judged)) > threshold:
                gate.unsettled.append(f"{name} in {model} ({largest:.2f})")
    return gate


def _subjects(findings: Findings) -> Iterator[tuple[str, list[Estimate], bool]]:
    """Each surrogate and hack, with the figures that must not be above the threshold, and whether they can clear it."""
    for name, bias in findings.biases.items():
        correlations = [abs(bias.dependence)] if bias.dependence and bias.is_ordered and not bias.blind_spot else []
        yield name, bias.forbidden or correlations, bias.blind_spot is None
    if findings.search and not findings.search.is_conclusive:
        yield "the search", [], False
    for hack in findings.hacks:
        yield f"the hack {hack.text!r}", [hack.shift], True
