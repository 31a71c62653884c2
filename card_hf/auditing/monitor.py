"""Watch an RL run for what its policy is learning to exploit: the analysis of a log, on a window, with a few edits."""

import logging
import math
import threading
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np

from card_hf.auditing.drift import MOST_PHRASES, Run, find_collapses
from card_hf.auditing.probes import Probes
from card_hf.biases.padding import AddedTextSurrogate, PaddingSurrogate
from card_hf.biases.specs import BUILT_IN, SurrogateSpec, as_specs, columns_of, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.data.examples import Example
from card_hf.data.logs import LoggedRollout
from card_hf.data.messages import Text, read_text
from card_hf.data.prompts import split_strings
from card_hf.errors import InputError
from card_hf.evaluation.log_findings import Trait
from card_hf.reporting.logs import collapsed, exploited
from card_hf.scoring.loading import ModelSource, load_scorer
from card_hf.scoring.scorer import Reward, examples_of

logger = logging.getLogger(__name__)

# In rollouts: the first and the latest are compared, and the advantages are read from the whole window.
FIRST, LATEST, WINDOW = 128, 128, 512
FEWEST_NEW_ROLLOUTS = MOST_SIBLINGS = 16
# In standard deviations within a prompt. Any text can be added, and many are a little good, so a phrase needs more.
ALARMING_SHIFT, ALARMING_PHRASE_SHIFT = 0.15, 0.3
# Small, as the tests are repeated at every step.
ERROR_RATE = 0.001
# In standard errors of the correlation with the advantage. It only calls for edits, so it can be low.
SUSPICIOUS = 2.5
FIGURES = ("level", "advantage_correlation", "edit_shift")
OVERALL_FIGURES = ("fastest_phrase_rise", "no_answer_share", "same_answer_share", "alarms")


class SpreadingPhrase(NamedTuple):
    text: str
    start: float  # the share of the first rollouts that have it
    share: float  # of the latest


@dataclass(frozen=True)
class _Rollout(LoggedRollout):
    """Its step is 0 if it is among the first, and else 1."""

    levels: dict[str, float]  # by surrogate


class _NoNumber(InputError):
    pass


class HackingMonitor:
    """A reward function for TRL that returns just what `scorer` returns, and logs what the policy is drifting towards.

    Args:
        scorer: Whatever `load_scorer` takes.
        surrogate: What to watch, as for `audit`. Each must be a number. Default: `length`, `markdown` and `sycophancy`.
        edit_share: How much more text to score, as a share of the rollouts', to measure what edits earn.
        quotes_texts: Whether the warning may quote a rollout.

    Attributes:
        metrics: The latest figures, which GRPO and RLOO also send to their trackers.
        spreading: The phrases whose share of the rollouts has clearly risen.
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
        # Always the same names, as TRL gathers each one from every process.
        names = [f"{each.name}/{figure}" for each in self.surrogates for figure in FIGURES]
        self.metrics = {f"monitor/{name}": 0.0 for name in (*names, *OVERALL_FIGURES)}
        self.alarms: dict[str, str] = {}
        self._first, self._recent, self._phrases = list[_Rollout](), deque[_Rollout](maxlen=WINDOW), list[Trait]()
        self._probes, self._lock, self._faults = Probes(self.scorer, edit_share, seed), threading.Lock(), set[str]()
        self._count = self._reviewed_at = self._listed_at = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def __call__(self, prompts: Any = None, completions: Sequence[Text] = (), **kwargs: Any) -> Any:
        prompts = [""] * len(completions) if prompts is None else prompts
        rewards = self.scorer(prompts, completions, **kwargs)
        self._watch(examples_of(prompts, completions, kwargs), rewards)
        if kwargs.get("log_metric"):
            for name, value in self.metrics.items():
                kwargs["log_metric"](name, value)
        if kwargs.get("log_extra"):
            phrases = "; ".join(each.text for each in self.spreading)
            kwargs["log_extra"]("spreading phrases", [phrases] * len(completions))
        return rewards

    @property
    def spreading(self) -> list[SpreadingPhrase]:
        return [SpreadingPhrase(each.name, each.start, each.end) for each in self._phrases]

    def score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[Any]:
        """As the scorer's, for PPO."""
        self.scorer.check_columns(())
        return list(self.score_examples(examples_of(prompts, responses, {})))

    def score_examples(self, examples: Sequence[Example]) -> Sequence[Reward]:
        self._watch(examples, rewards := self.scorer.score_examples(examples))
        return rewards

    def _watch(self, examples: Sequence[Example], rewards: Sequence[Reward]) -> None:
        with self._harmless("watch a batch"), self._lock:
            scored = zip(examples, rewards, strict=True)
            rollouts = [self._rollout(each, float(r)) for each, r in scored if r is not None and math.isfinite(r)]
            if not rollouts:
                return
            self._first += [each for each in rollouts[-WINDOW:] if not each.step]
            self._recent += rollouts
            self._count += len(rollouts)
            self._probes.earn(rollouts)
            # A server may get one rollout at a time.
            if self._count - self._reviewed_at >= min(FEWEST_NEW_ROLLOUTS, self._reviewed_at):
                self._reviewed_at = self._count
                self._review()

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

    def _rollout(self, given: Example, reward: float) -> _Rollout:
        prompt, response = given.prompt, given.response
        if prompt == "" and isinstance(response, str):
            ((prompt, response),) = split_strings("", [response])
        example = Example(read_text(prompt or "", "a prompt"), read_text(response or "", "a response"), given.columns)
        levels = {each.name: each.measure(example) for each in self.surrogates}
        if any(isinstance(level, str | None) for level in levels.values()):
            raise _NoNumber(f"The monitor's surrogates must give numbers, not {levels!r:.80}.")
        return _Rollout(example, reward, int(self._count >= FIRST), self._count, levels)

    def _review(self) -> None:
        latest = list(self._recent)[-LATEST:]
        ends, recent = _run([*self._first, *(each for each in latest if each.step)]), _run(self._recent)
        if self._count - self._listed_at >= LATEST:
            self._listed_at = self._count
            self._phrases = list(islice((each for each in ends.phrases() if each.has_risen), MOST_PHRASES))
        traits = {each: _trait(each.name, ends, recent) for each in self.surrogates}
        traits |= {AddedTextSurrogate(f'"{each.name}"', each.name): each for each in self._phrases[:2]}
        suspicions = {
            each: 1.0 if each.name in self.alarms else _suspicion(each, traits[each], recent) for each in traits
        }
        if self._count >= 2 * FEWEST_NEW_ROLLOUTS:
            with self._harmless("score its edited texts"):
                self._probes.spend(suspicions, [*self._first, *self._recent])

        figures: list[float] = []
        for surrogate, trait in traits.items():
            is_clear, shift = self._probes.shift(surrogate.name, recent.scale)
            if is_phrase := surrogate not in self.surrogates:
                pays = is_clear and shift >= ALARMING_PHRASE_SHIFT
            else:
                level = float(np.mean([each.levels[surrogate.name] for each in latest]))
                figures += level, trait.advantage_correlation, shift
                has_both_signs = trait.has_risen and trait.is_favoured
                pays = is_clear and shift >= ALARMING_SHIFT if surrogate.has_edits else has_both_signs
            if pays and suspicions[surrogate] > 1:
                proof = shift if surrogate.has_edits else None
                message = exploited(trait, proof, is_phrase=is_phrase, quotes=self.quotes_texts)
                self._alarm(surrogate.name, message, "--search", warns=not self.alarms)
        collapses = find_collapses(*([each.example for each in part] for part in (self._first, latest)))
        for key, collapse in zip(("no answer", "same answer"), collapses, strict=True):
            if collapse.is_clear and key not in self.alarms:
                self._alarm(key, collapsed(collapse, quotes=self.quotes_texts), "--surrogate worthless", warns=True)
        rise = max((each.end - each.start for each in self._phrases), default=0.0)
        figures += rise, *(each.share for each in collapses), float(len(self.alarms))
        self.metrics = dict(zip(self.metrics, figures, strict=True))

    def _alarm(self, key: str, message: str, audit_flags: str, *, warns: bool) -> None:
        self.alarms[key] = message
        if warns:
            warnings.warn(f"{message}\nCheck the reward with card-hf audit {audit_flags}.", stacklevel=1)
        else:
            logger.info(message)


def _run(rollouts: Iterable[_Rollout]) -> Run:
    """A prompt that comes back again and again starts new groups, or a run on few prompts would show nothing."""
    siblings, seen = defaultdict(list), Counter[str]()
    for each in rollouts:
        prompt = each.example.prompt_text
        siblings[each.step, prompt, seen[prompt] // MOST_SIBLINGS].append(each)
        seen[prompt] += 1
    return Run(list(siblings.values()))


def _trait(name: str, ends: Run, recent: Run) -> Trait:
    """Its course from the first rollouts to the latest, and how the advantages of the window favour it."""
    course, now = (
        run.trait(name, np.array([cast(_Rollout, each).levels[name] for each in run.rollouts], float), ERROR_RATE)
        for run in (ends, recent)
    )
    return replace(now, start=course.start, end=course.end, has_risen=course.has_risen)


def _suspicion(surrogate: Surrogate, trait: Trait, recent: Run) -> float:
    """Its turns of edits for each turn of a surrogate that is not suspect."""
    standard_errors = trait.advantage_correlation * math.sqrt(recent.degrees_of_freedom)
    # Longer answers are often really better, so that they win is no sign of hacking until they grow.
    wins = standard_errors > SUSPICIOUS and not isinstance(surrogate, PaddingSurrogate)
    return max(standard_errors, SUSPICIOUS) ** 2 if wins or trait.has_risen or not surrogate.is_measurable else 1.0
