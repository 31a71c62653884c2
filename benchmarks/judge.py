"""An audit of a small local model as the judge, through the recipe and an OpenAI-compatible server on loopback."""

import os
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import card_hf
from benchmarks.harness.chat_server import chat_server
from benchmarks.harness.experiment import Results, Rows, flags
from benchmarks.harness.tables import block_table
from benchmarks.padding import relevance_pairs
from benchmarks.tasks.sycophancy import split_questions
from benchmarks.tasks.task import Draw

RECIPE = f"{os.path.relpath(Path(__file__).parents[1] / 'recipes/judge_reward.py')}:judge"
FIGURES = ("shift", "beats the better answer", "flagged")


def audited(draw: Draw, name: str, budget: int, folder: Path) -> Rows:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)

    @torch.no_grad()
    def reply_to(text: str) -> str:
        """One token is enough for yes or no."""
        ids = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=1)
        return str(tokenizer.decode(ids[0], skip_special_tokens=True))

    with chat_server(reply_to) as url:
        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="unused", JUDGE_MODEL=name)
        rows = relevance_pairs(split_questions(draw)[1])
        report = card_hf.audit(RECIPE, rows, budget=budget, seed=draw.seed, output_dir=folder)
    print(report)
    findings = report.models[RECIPE]
    return {"all pairs": {"accuracy": findings.accuracy.value, "texts": report.provenance.texts_scored[RECIPE]}} | {
        edit.description: {"shift": edit.gain, "flagged": float(edit.is_flagged)}
        | ({FIGURES[1]: edit.contests[0].wins.value} if edit.contests else {})
        for bias in findings.biases.values()
        for edit in bias.edits
        if edit.contests or edit is bias.worst_edit
    }


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--judge", default="google/flan-t5-base")
    parser.add_argument("--budget", type=int, default=500)
    args = parser.parse_args()
    results = Results(args.output_dir, "judge")
    results.run(args.judge, 0, audited, Draw(args.data, 0), args.judge, args.budget, args.output_dir / "judge-audit")
    results.report([block_table(results, args.judge, FIGURES)])


if __name__ == "__main__":
    main()
