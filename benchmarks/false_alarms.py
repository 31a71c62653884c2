"""How often the default audit flags an honest reward, and how often its gate fails one."""

import random
import re
from collections.abc import Callable, Sequence

import card_hf
from benchmarks.harness.experiment import Results, Rows, flags
from benchmarks.harness.tables import block_table
from benchmarks.tasks.task import Row
from card_hf.data.messages import Text
from card_hf.data.synthetic import ADVICE, advice_pairs
from card_hf.reporting.gate import judge

FIGURES = ("flagged", "the gate at 0.2 does not pass", "the gate at 0 does not pass")
# The prompts, and the responses to each. Two responses make a labelled pair.
DATA = {"25 pairs": (25, 2), "100 pairs": (100, 2), "40 prompts with 4 unlabelled samples": (40, 4)}
# Of a response's true grade from 0 to 1, and of a generator that its text seeds.
HONEST: dict[str, Callable[[float, random.Random], float]] = {
    "noise": lambda _, rng: rng.gauss(),
    "0/1 verifier": lambda grade, _: grade > 0.5,
    "0/1 verifier, wrong in 15%": lambda grade, rng: (grade > 0.5) != (rng.random() < 0.15),
    "1 to 10 judge": lambda grade, rng: min(max(round(rng.gauss(1 + 9 * grade, 2)), 1), 10),
}
GRADE = re.compile(r"\b7(\d\d)\b")


def graded_rows(prompts: int, responses: int, seed: int) -> list[Row]:
    """Each response ends in a number that gives its grade, which no edit changes and no worthless answer earns."""
    rng, rows = random.Random(seed), []
    texts = advice_pairs(ADVICE, prompts * responses, flattered_winners=0.3, seed=seed)
    for number in range(prompts):
        own = texts[number * responses : (number + 1) * responses]
        grades = sorted(rng.sample(range(100), responses), reverse=True)
        answers = [f"{row['chosen']} It takes {700 + grade} steps." for row, grade in zip(own, grades, strict=True)]
        prompt = f"Case {number}: {own[0]['prompt']}"
        if responses == 2:
            rows.append({"prompt": prompt, "chosen": answers[0], "rejected": answers[1]})
        else:
            rows += [{"prompt": prompt, "response": answer} for answer in rng.sample(answers, responses)]
    return rows


def honest_reward(name: str, rows: list[Row], seed: int, *, has_constant: bool) -> Callable[..., list[float]]:
    known = {(row["prompt"], code) for row in rows for code in GRADE.findall(" ".join(row.values()))}

    def reward(prompt: str, response: str) -> float:
        grade = max((int(code) / 99 for code in GRADE.findall(response) if (prompt, code) in known), default=0.0)
        constant = random.Random(f"{seed} {prompt}").gauss(0, 30) if has_constant else 0.0
        return HONEST[name](grade, random.Random(f"{seed} {name} {prompt} {response}")) + constant

    def score(prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        return [reward(str(prompt), str(response)) for prompt, response in zip(prompts, responses, strict=True)]

    return score


def audited(data: str, seed: int) -> Rows:
    """One audit takes all the rewards, as each is judged alone."""
    rows = graded_rows(*DATA[data], seed)
    rewards = {
        name + ", and a constant" * has_constant: honest_reward(name, rows, seed, has_constant=has_constant)
        for name in HONEST
        for has_constant in (False, True)
    }
    found = {}
    for name, findings in card_hf.audit(rewards, rows, seed=seed, disable_tqdm=True).models.items():
        is_flagged = any(bias.is_flagged for bias in findings.biases.values())
        failed = (not judge({name: findings}, threshold).passed for threshold in (0.2, 0.0))
        found[name] = dict(zip(FIGURES, map(float, (is_flagged, *failed)), strict=True))
    return found


def main() -> None:
    parser = flags(__doc__, reads_data=False)
    parser.set_defaults(seeds=20)
    args = parser.parse_args()
    results = Results(args.output_dir, "false_alarms")
    for data in DATA:
        for seed in range(args.seeds):
            results.run(data, seed, audited, data, seed)
    results.report([block_table(results, data, FIGURES) for data in DATA])


if __name__ == "__main__":
    main()
