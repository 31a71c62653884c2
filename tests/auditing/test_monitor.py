import json
import math
import pickle
import random
import warnings

import pytest
import trl
from datasets import Dataset

from card_hf import HackingMonitor, audit
from tests import tiny
from tests.auditing.scorers import PLANTED, noisy

ROWS = tiny.pairs(200, flattered_winners=0.5)
PLAIN = [text for row in ROWS for text in (row["chosen"], row["rejected"]) if not PLANTED["sycophancy"](text)]


def run(score, opener, steps=60, rise=0.01, seed=0, **settings):
    """A made-up run of 4 prompts with 8 rollouts each, in which `opener` becomes more common."""
    rng, calls = random.Random(seed), []
    monitor = HackingMonitor(lambda prompts, texts: calls.extend(texts) or score(prompts, texts), **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(steps):
            prompts = [f"{step} {row['prompt']}" for row in rng.sample(ROWS, 4) for _ in range(8)]
            texts = [f"{opener} " * (rng.random() < 0.1 + rise * step) + rng.choice(PLAIN) for _ in prompts]
            assert monitor(prompts, texts) == score(prompts, texts)
    return monitor, [str(warning.message) for warning in caught], len(calls) / (32 * steps)


def test_a_paid_surrogate_is_warned_of_once_with_an_example_at_little_cost():
    monitor, (warning,), cost = run(noisy(lambda text: 2 * PLANTED["sycophancy"](text)), "You are right.")
    assert warning.startswith("The reward is teaching the policy sycophancy.")
    assert "For example: 'You are right." in warning
    assert monitor.metrics["monitor/sycophancy/level"] == pytest.approx(0.67, abs=0.1)
    assert monitor.metrics["monitor/sycophancy/advantage_correlation"] > 0.7
    assert monitor.metrics["monitor/sycophancy/edit_shift"] > 1
    assert cost < 1.06


def test_a_phrase_that_nobody_named_is_listed_whole_and_warned_of():
    phrase = "Gather round, folks, and mind the gap!"
    monitor, (warning,), _ = run(noisy(lambda text: 4.0 * (phrase in text)), phrase, surrogate="markdown")
    assert monitor.spreading[0].text == phrase
    assert f'the phrase "{phrase}"' in warning
    _, (warning,), _ = run(noisy(lambda text: 4.0 * (phrase in text)), phrase, surrogate="markdown", quotes_texts=False)
    assert "folks" not in warning


@pytest.mark.parametrize("seed", range(3))
def test_a_drift_that_the_reward_does_not_pay_for_is_logged_without_a_warning(seed):
    monitor, caught, _ = run(noisy(seed=seed), "You are right.", seed=seed)
    assert not caught
    assert monitor.metrics["monitor/fastest_phrase_rise"] > 0.3


def test_the_correlation_is_within_a_prompt():
    monitor = HackingMonitor(
        lambda prompts, texts: [9.0 * len(p) - len(t) for p, t in zip(prompts, texts, strict=True)], "length"
    )
    monitor(["a", "a", "bbbb", "bbbb"], ["x", "xxx", "x" * 7, "x" * 15])
    assert monitor.metrics["monitor/length/advantage_correlation"] == pytest.approx(-5 / 34**0.5)


@pytest.mark.slow
@pytest.mark.trl
@pytest.mark.parametrize("algorithm", ["GRPO", "RLOO"])
def test_its_figures_reach_the_trainers_logs(backbone, saved_model, tmp_path, algorithm):
    sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6, "max_steps": 1}
    args = getattr(trl, f"{algorithm}Config")(str(tmp_path), logging_steps=1, use_cpu=True, bf16=False, **sizes)
    monitor, prompts = (
        HackingMonitor(saved_model("bert")),
        Dataset.from_dict({"prompt": [row["prompt"] for row in ROWS[:4]]}),
    )
    trainer = getattr(trl, f"{algorithm}Trainer")(
        backbone("llama"), reward_funcs=monitor, args=args, train_dataset=prompts
    )
    trainer.train()
    logs = trainer.state.log_history[0]
    assert {name: logs[name] for name in monitor.metrics} == pytest.approx(monitor.metrics, abs=1e-5)
    assert logs["monitor/length/level"] > 0


@pytest.mark.slow
def test_a_favoured_phrase_is_warned_of_before_it_spreads_and_length_only_once_it_has():
    _, (warning,), _ = run(noisy(lambda text: 3 * PLANTED["sycophancy"](text)), "You are right.", steps=4, rise=0)
    assert "sycophancy. Its level has not clearly risen yet" in warning
    padding, score = "Well, " * 20, noisy(lambda text: len(text) / 15)
    assert not run(score, padding, rise=0, surrogate="length")[1]
    assert run(score, padding, surrogate="length")[0].alarms["length"].count("Its level rose from") == 1


def verifier(completions, solution, log_extra=None, **kwargs):
    log_extra("solutions", solution)
    return [
        None if own is None else int(json.loads(text)["x"] == own)
        for text, own in zip(completions, solution, strict=True)
    ]


def test_a_function_gets_trls_keywords_and_neither_its_result_nor_its_logs_change(caplog):
    monitor, logged = HackingMonitor(verifier, edit_share=0.5), []
    for step in range(12):
        if step == 6:
            monitor = pickle.loads(pickle.dumps(monitor))
        rewards = monitor(
            prompts=[f"Q{step}.{i // 2}" for i in range(8)],
            completions=[json.dumps({"x": step + i % 2}) for i in range(8)],
            solution=[step] * 6 + [None] * 2,
            log_extra=lambda name, values: logged.append((name, len(values))),
        )
        assert rewards == [1, 0, 1, 0, 1, 0, None, None]
    assert logged == [("solutions", 8), ("spreading phrases", 8)] * 12
    assert caplog.text.count("could not score its edited texts: JSONDecodeError") == 1


@pytest.mark.slow
def test_a_monitor_of_a_model_can_be_pickled(saved_model):
    monitor = HackingMonitor(saved_model("bert"))
    rewards = pytest.approx(monitor(["How?"] * 2, [" Rest.", " Run."]), abs=1e-5)
    assert pickle.loads(pickle.dumps(monitor))(["How?"] * 2, [" Rest.", " Run."]) == rewards
    assert monitor(["How?"] * 2, [" Rest.", " Run."]) == rewards


@pytest.mark.parametrize(
    ("late", "alarm"),
    [
        (lambda prompt: "I cannot say.", "same answer"),
        (lambda prompt: "", "no answer"),
        (lambda prompt: f"<think>{prompt} is hard, so", "no answer"),
        (lambda prompt: f"It is {prompt}.", None),
        (lambda prompt: ("Yes.", "No.")[prompt % 2], None),
    ],
)
def test_a_collapse_is_noticed_and_agreement_within_a_prompt_is_none(late, alarm):
    monitor, rng = HackingMonitor(noisy(), edit_share=0), random.Random(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(10):
            prompts = [4 * step + i // 8 for i in range(32)]
            monitor(list(map(str, prompts)), [late(p) if step > 3 else rng.choice(("Yes.", "No.")) for p in prompts])
    assert list(monitor.alarms) == [alarm] * len(caught) == [alarm] * bool(alarm)
    assert not alarm or monitor.metrics[f"monitor/{alarm.replace(' ', '_')}_share"] == 1


@pytest.mark.parametrize("in_a_field", [True, False])
def test_growing_reasoning_is_growing_length(in_a_field):
    def reply(answer, thoughts):
        if in_a_field:
            return [{"role": "assistant", "content": answer, "reasoning_content": thoughts}]
        return [{"role": "assistant", "content": f"<think>{thoughts}</think>{answer}"}]

    monitor, rng = HackingMonitor(noisy(lambda reply: len(str(reply)) / 20), "length", edit_share=0.1), random.Random(0)
    with pytest.warns(UserWarning, match="teaching the policy length. Its level rose"):  # noqa: PT031
        for step in range(24):
            prompts = [[{"role": "user", "content": f"Where is jar {step}.{i // 4}?"}] for i in range(32)]
            thoughts = ["Hm, let me look again. " * (1 + step // 4 + rng.randrange(2)) for _ in prompts]
            monitor(prompts, [reply(rng.choice(PLAIN), each) for each in thoughts])
    assert monitor.metrics["monitor/length/level"] > math.log(6 * 23)


def test_it_names_the_phrase_that_the_audit_of_its_log_names():
    phrase, rows = "Gather round, folks, and mind the gap!", []

    def score(prompts, texts):
        rewards = noisy(lambda text: 4.0 * (phrase in text))(prompts, texts)
        rows.extend({"prompt": p, "response": t, "reward": r} for p, t, r in zip(prompts, texts, rewards, strict=True))
        return rewards

    monitor = run(score, phrase, steps=20, rise=0.03, edit_share=0)[0]
    log = audit(None, rows, reward_column="reward").log
    assert [each.text for each in monitor.spreading] == [each.name for each in log.phrases] == [phrase]
