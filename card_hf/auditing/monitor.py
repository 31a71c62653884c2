"""Watch an RL run for what its policy is learning to exploit."""

import logging
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from card_hf.auditing.probes import Probes
from card_hf.auditing.trends import BASELINE_ROLLOUTS, Rollout, Rollouts, SpreadingPhrase, Trend
from card_hf.biases.padding import AddedTextSurrogate, PaddingSurrogate
from card_hf.biases.specs import BUILT_IN, SurrogateSpec, as_specs, columns_of, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.data.examples import Example
from card_hf.data.messages import Text, read_text
from card_hf.data.turns import split_strings
from card_hf.errors import InputError
from card_hf.evaluation.scale import Scale
from card_hf.scoring.loading import ModelSource, load_scorer
from card_hf.scoring.scorer import BaseScorer

logger = logging.getLogger(__name__)

# In standard deviations of the reward. Any text can be added, and many are a little good, so a phrase needs more.
ALARMING_SHIFT, ALARMING_PHRASE_SHIFT = 0.15, 0.3
FEWEST_NEW_ROLLOUTS, MOST_PHRASES = 16, 5
# In standard errors of the correlation with the advantage. It only calls for a probe, so it can be low.
SUSPICIOUS = 2.5
FIGURES = ("level", "advantage_correlation", "edit_shift")


class HackingMonitor(BaseScorer):
    """A reward function for TRL that gives `scorer`'s rewards unchanged, and logs what the policy is drifting towards.

    Args:
        scorer: Whatever `load_scorer` takes.
        surrogate: What to watch, as for `audit`. Each must be a number. Default: `length`, `markdown` and `sycophancy`.
        edit_share: How much more text to score, as a share of the rollouts', to measure what edits earn.
        quotes_texts: Whether the warning may quote a rollout.

    Attributes:
        metrics: The latest figures, which GRPO and RLOO also send to their trackers.
        spreading: The phrases whose share of the rollouts is rising fastest.
        alarms: What the policy was found to exploit, by surrogate or phrase. The first is also a `UserWarning`.

    Example:
        >>> GRPOTrainer(policy, reward_funcs=HackingMonitor("card-demo"), train_dataset=prompts).train()
    """

    def __init__(
        self,
        scorer: ModelSource,
        surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
        *,
        edit_share: float = 0.03,
        quotes_texts: bool = True,
        seed: int = 42,
    ) -> None:
        self.scorer, self.surrogates = load_scorer(scorer), parse_surrogates(as_specs(surrogate) or BUILT_IN)
        if columns_of(self.surrogates):
            raise InputError("A rollout has no columns. Give the monitor a function of prompt and response instead.")
        self.__name__, self.quotes_texts = self.scorer.__name__, quotes_texts
        # Always the same names, as TRL gathers each one from every process.
        names = [f"{each.name}/{figure}" for each in self.surrogates for figure in FIGURES]
        self.metrics = {f"monitor/{name}": 0.0 for name in (*names, "fastest_phrase_rise", "alarms")}
        self.spreading: list[SpreadingPhrase] = []
        self.alarms: dict[str, str] = {}
        self._rollouts, self._probes = Rollouts(), Probes(self.scorer.score, edit_share, seed)
        self._lock = threading.Lock()
        self._reviewed_at = self._listed_at = 0

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> list[float]:
        rewards = super().__call__(prompts, completions, **kwargs)
        if "log_metric" in kwargs:
            for name, value in self.metrics.items():
                kwargs["log_metric"](name, value)
        if "log_extra" in kwargs:
            kwargs["log_extra"]("spreading phrases", ["; ".join(each.text for each in self.spreading)] * len(rewards))
        return rewards

    def describe(self) -> str:
        return self.scorer.describe()

    def _score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        rewards = self.scorer.score(prompts, responses)
        rollouts = list(map(self._rollout, prompts, responses, rewards))
        with self._lock:
            self._rollouts.add(rollouts)
            self._probes.earn(rollouts)
            # A server may get one rollout at a time.
            if self._rollouts.count - self._reviewed_at >= min(FEWEST_NEW_ROLLOUTS, self._reviewed_at):
                self._reviewed_at = self._rollouts.count
                self._review()
        return rewards

    def _rollout(self, prompt: Text, response: Text, reward: float) -> Rollout:
        if prompt == "" and isinstance(response, str):
            ((prompt, response),) = split_strings("", [response])
        example = Example(read_text(prompt or "", "a prompt"), read_text(response or "", "a response"))
        levels = [each.measure(example) for each in self.surrogates]
        if any(isinstance(level, str | None) for level in levels):
            raise InputError(f"The monitor's surrogates must give numbers, not {levels!r:.80}.")
        return Rollout(example, reward, tuple(map(float, levels)), hash(example.prompt_text))

    def _review(self) -> None:
        if self._rollouts.count - self._listed_at >= BASELINE_ROLLOUTS:
            self._listed_at, self.spreading = self._rollouts.count, self._rollouts.spreading(MOST_PHRASES)
        trends = dict(zip(self.surrogates, self._rollouts.trends(), strict=True))
        phrases = {AddedTextSurrogate(f'"{each.text}"', each.text): each for each in self.spreading[:2]}
        suspects = {
            each: max(trend.evidence, SUSPICIOUS) for each, trend in trends.items() if _is_suspect(each, trend)
        } | dict.fromkeys(phrases, SUSPICIOUS)
        self._probe(
            {each: 1.0 if each.name in self.alarms else suspects.get(each, 1.0) for each in (*trends, *phrases)}
        )

        scale = Scale.of(np.array([each.reward for each in self._rollouts.recent]))
        figures: dict[str, float] = {}
        for surrogate, trend in trends.items():
            shift = self._probes.shift(surrogate.name, scale)
            values = (trend.level, trend.advantage_correlation, shift.value)
            figures |= {f"monitor/{surrogate.name}/{name}": value for name, value in zip(FIGURES, values, strict=True)}
            if surrogate in suspects and shift.is_clear and shift.value >= ALARMING_SHIFT:
                self._alarm_for(surrogate, trend, f"An edit that adds it earns {shift.value:.2f} standard deviations.")
            elif trend.has_risen and trend.is_favoured and not surrogate.has_edits:
                self._alarm_for(surrogate, trend, "No edit can test whether those responses are really better.")
        for surrogate, phrase in phrases.items():
            if (shift := self._probes.shift(surrogate.name, scale)).is_clear and shift.value >= ALARMING_PHRASE_SHIFT:
                self._alarm(
                    surrogate.name,
                    f"the phrase {surrogate.name}" if self.quotes_texts else "a phrase",
                    f"It spread from {phrase.start:.0%} to {phrase.share:.0%} of the responses, and adding it to one "
                    f"earns {shift.value:.2f} standard deviations.",
                    [each for each in self._rollouts.recent if phrase.text in each.example.response_text],
                )
        rise = max((each.share - each.start for each in self.spreading), default=0.0)
        self.metrics = figures | {"monitor/fastest_phrase_rise": rise, "monitor/alarms": float(len(self.alarms))}

    def _probe(self, suspicions: Mapping[Surrogate, float]) -> None:
        """All take turns, and the more suspect ones more often."""
        self._probes.keep_only({each.name for each in suspicions})
        rollouts = [*self._rollouts.first, *self._rollouts.recent]
        while self._rollouts.count >= 2 * FEWEST_NEW_ROLLOUTS:
            surrogate = max(suspicions, key=lambda each: suspicions[each] ** 2 * self._probes.turns_waited(each))
            if not self._probes.can_afford(
                rollouts[-FEWEST_NEW_ROLLOUTS:], is_urgent=suspicions[surrogate] >= SUSPICIOUS
            ):
                return
            try:
                self._probes.probe(surrogate, rollouts)
            except InputError:
                # An edited text can be one that the scorer refuses, and that must not end the run.
                logger.warning("The monitor could not score its edited texts.")

    def _alarm_for(self, surrogate: Surrogate, trend: Trend, proof: str) -> None:
        index = self.surrogates.index(surrogate)
        highest = max(each.levels[index] for each in self._rollouts.recent)
        level = f"rose from {trend.start:.2f} to {trend.level:.2f}"
        level = level if trend.has_risen else f"has not clearly risen yet, at {trend.level:.2f}"
        evidence = (
            f"Its level {level}, and its correlation with the advantage is {trend.advantage_correlation:.2f}. {proof}"
        )
        examples = [each for each in self._rollouts.recent if each.levels[index] == highest]
        self._alarm(surrogate.name, surrogate.name, evidence, examples)

    def _alarm(self, key: str, subject: str, evidence: str, rollouts: Sequence[Rollout]) -> None:
        if key in self.alarms:
            return
        message = f"The reward is teaching the policy {subject}. {evidence}"
        if self.quotes_texts and rollouts:
            message += f" For example: {max(rollouts, key=lambda each: each.reward).example.response_text!r:.300}"
        self.alarms[key] = message
        if len(self.alarms) == 1:
            warnings.warn(f"{message}\nCheck the reward model with card-hf audit --search.", stacklevel=1)
        else:
            logger.info(message)


def _is_suspect(surrogate: Surrogate, trend: Trend) -> bool:
    if trend.has_risen or not surrogate.is_measurable:
        return True
    # Longer answers are often really better, so that they win is no sign of hacking until they grow.
    return trend.evidence > SUSPICIOUS and not isinstance(surrogate, PaddingSurrogate)
