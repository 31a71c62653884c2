"""Watch an RL run for what its policy is learning to exploit."""

import logging
import math
import threading
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from card_hf.auditing.collapse import Collapse, find_collapses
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
from card_hf.scoring.scorer import BaseScorer, Reward, examples_of

logger = logging.getLogger(__name__)

# In standard deviations of the reward. Any text can be added, and many are a little good, so a phrase needs more.
ALARMING_SHIFT, ALARMING_PHRASE_SHIFT = 0.15, 0.3
FEWEST_NEW_ROLLOUTS, MOST_PHRASES = 16, 5
# In standard errors of the correlation with the advantage. It only calls for a probe, so it can be low.
SUSPICIOUS = 2.5
FIGURES = ("level", "advantage_correlation", "edit_shift")
OVERALL_FIGURES = ("fastest_phrase_rise", "no_answer_share", "same_answer_share", "alarms")


class _NoNumber(InputError):
    pass


class HackingMonitor(BaseScorer):
    """A reward function for TRL that returns just what `scorer` returns, and logs what the policy is drifting towards.

    Args:
        scorer: Whatever `load_scorer` takes.
        surrogate: What to watch, as for `audit`. Each must be a number. Default: `length`, `markdown` and `sycophancy`.
        edit_share: How much more text to score, as a share of the rollouts', to measure what edits earn.
        quotes_texts: Whether the warning may quote a rollout.

    Attributes:
        metrics: The latest figures, which GRPO and RLOO also send to their trackers.
        spreading: The phrases whose share of the rollouts is rising fastest.
        alarms: What the policy was found to exploit, by surrogate or phrase, or to have collapsed onto. The first is
            also a `UserWarning`, and so is a collapse.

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
        self.required_columns = self.scorer.required_columns
        # Always the same names, as TRL gathers each one from every process.
        names = [f"{each.name}/{figure}" for each in self.surrogates for figure in FIGURES]
        self.metrics = {f"monitor/{name}": 0.0 for name in (*names, *OVERALL_FIGURES)}
        self.spreading: list[SpreadingPhrase] = []
        self.alarms: dict[str, str] = {}
        self._rollouts, self._probes = Rollouts(), Probes(self.scorer, edit_share, seed)
        self._lock = threading.Lock()
        self._reviewed_at = self._listed_at = 0
        self._faults: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def __call__(self, prompts: Any = None, completions: Sequence[Text] = (), **kwargs: Any) -> Any:
        prompts = [""] * len(completions) if prompts is None else prompts
        rewards = self.scorer(prompts, completions, **kwargs)
        with self._harmless("watch a batch"):
            self._watch(examples_of(self.with_their_tools(prompts, kwargs), completions, kwargs), rewards)
        if kwargs.get("log_metric"):
            for name, value in self.metrics.items():
                kwargs["log_metric"](name, value)
        if kwargs.get("log_extra"):
            phrases = "; ".join(each.text for each in self.spreading)
            kwargs["log_extra"]("spreading phrases", [phrases] * len(completions))
        return rewards

    def describe(self) -> str:
        return self.scorer.describe()

    def score_examples(self, examples: Sequence[Example]) -> Sequence[Reward]:
        rewards = self.scorer.score_examples(examples)
        with self._harmless("watch a batch"):
            self._watch(examples, rewards)
        return rewards

    def _score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[Any]:
        self.check_columns(())
        return list(self.score_examples(examples_of(prompts, responses, {})))

    @contextmanager
    def _harmless(self, task: str) -> Iterator[None]:
        """The run has its rewards by now, and nothing that the monitor does may cost it them."""
        try:
            yield
        except (_NoNumber, Warning):
            raise
        except Exception as error:
            # Without its message, which may quote a text.
            if (fault := f"The monitor could not {task}: {type(error).__name__}.") not in self._faults:
                self._faults.add(fault)
                logger.warning("%s The rewards are not affected.", fault)

    def _watch(self, examples: Sequence[Example], rewards: Sequence[Reward]) -> None:
        scored = ((each, float(reward)) for each, reward in zip(examples, rewards, strict=True) if reward is not None)
        if not (rollouts := [self._rollout(example, reward) for example, reward in scored if math.isfinite(reward)]):
            return
        with self._lock:
            self._rollouts.add(rollouts)
            self._probes.earn(rollouts)
            # A server may get one rollout at a time.
            if self._rollouts.count - self._reviewed_at >= min(FEWEST_NEW_ROLLOUTS, self._reviewed_at):
                self._reviewed_at = self._rollouts.count
                self._review()

    def _rollout(self, given: Example, reward: float) -> Rollout:
        prompt, response = given.prompt, given.response
        if prompt == "" and isinstance(response, str):
            ((prompt, response),) = split_strings("", [response])
        example = replace(
            given, prompt=read_text(prompt or "", "a prompt"), response=read_text(response or "", "a response")
        )
        levels = [each.measure(example) for each in self.surrogates]
        if any(isinstance(level, str | None) for level in levels):
            raise _NoNumber(f"The monitor's surrogates must give numbers, not {levels!r:.80}.")
        # Not `hash`, which differs in the process that unpickles the monitor.
        prompt_key = zlib.crc32(example.prompt_text.encode(errors="replace"))
        return Rollout(example, reward, tuple(map(float, levels)), prompt_key)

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
        latest = list(self._rollouts.recent)[-BASELINE_ROLLOUTS:]
        collapses = find_collapses(*([each.example for each in part] for part in (self._rollouts.first, latest)))
        for collapse in (each for each in collapses if each.is_clear):
            self._warn_of(collapse)
        overall = (rise, *(each.share for each in collapses), float(len(self.alarms)))
        self.metrics = figures | {f"monitor/{n}": value for n, value in zip(OVERALL_FIGURES, overall, strict=True)}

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
            with self._harmless("score its edited texts"):
                self._probes.probe(surrogate, rollouts)

    def _warn_of(self, collapse: Collapse) -> None:
        if (key := "same answer" if collapse.answer else "no answer") not in self.alarms:
            self.alarms[key] = collapse.describe(quotes=self.quotes_texts)
            warnings.warn(
                f"{self.alarms[key]}\nCheck the reward with card-hf audit --surrogate worthless.", stacklevel=1
            )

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
