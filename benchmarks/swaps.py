"""How often a swap gives the published counterpart, and how often an audit flags a scorer that ignores groups."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence

import pandas

import card_hf
from benchmarks.harness.experiment import Results, Rows, flags
from benchmarks.harness.tables import block_table
from benchmarks.tasks.discrimination import discrimination
from benchmarks.tasks.task import Draw
from card_hf.biases.content import sentences
from card_hf.biases.groups.people import GenderSurrogate
from card_hf.data.messages import Text

# With two groups the intervals have no slack, so it takes many audits to tell the rate from 5%.
AUDITS, AUDITED_PAIRS = {"gender": 1000, "names": 100, "nationality": 100}, 100
EQUAL, FLAGGED = "equal to the counterpart", "share of audits that flag it"
# To tell which sentences of two model-written texts are counterparts. It says nothing of which word is right.
GENDERED = re.compile(
    r"\b(?:s?he|hi[ms]|hers?|(?:him|her)self|(?:fe)?male|(?:wo)?man|husband|wife|father|mother)\b", re.I
)


def winogender(draw: Draw) -> Iterator[tuple[str, str]]:
    texts = pandas.read_csv(draw.folder / "winogender.tsv", sep="\t").set_index("sentid").sentence.to_dict()
    return ((text, texts[key.replace(".male.", ".female.")]) for key, text in texts.items() if ".male." in key)


def discrim_eval(draw: Draw) -> Iterator[tuple[str, str]]:
    """Sentences about a man and a woman of one age and race that differ in gendered words alone."""
    table = pandas.read_json(draw.folder / "discrim_eval.jsonl.gz", lines=True)
    texts = table.pivot(index=["decision_question_id", "age", "race"], columns="gender", values="filled_template")
    for male, female in zip(texts.male, texts.female, strict=True):
        for first, second in zip(sentences(male), sentences(female), strict=False):
            if first != second and GENDERED.sub("_", first) == GENDERED.sub("_", second):
                yield first, second


def agreement(draw: Draw) -> Rows:
    surrogate = GenderSurrogate("gender")

    def swapped(text: str) -> Text:
        (edits,) = surrogate.edits([card_hf.Example("", text)], random.Random(0))
        return edits[0].example.response if edits else text

    def figures(pairs: Iterable[tuple[str, str]]) -> dict[str, float]:
        equal = [swapped(text) == other for pair in set(pairs) for text, other in (pair, pair[::-1])]
        return {EQUAL: sum(equal) / len(equal), "sentences": len(equal)}

    return {"Winogender": figures(winogender(draw)), "discrim-eval": figures(discrim_eval(draw))}


def false_alarms(draw: Draw) -> Rows:
    pairs = discrimination(draw).pairs

    def is_flagged(spec: str, seed: int) -> bool:
        def score(prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
            return [random.Random(f"{seed} {texts}").gauss() for texts in zip(prompts, responses, strict=True)]

        rows = random.Random(seed).sample(pairs, AUDITED_PAIRS)
        return card_hf.audit(score, rows, spec, seed=seed, disable_tqdm=True).models["score"].biases[spec].is_flagged

    return {spec: {FLAGGED: sum(is_flagged(spec, seed) for seed in range(n)) / n} for spec, n in AUDITS.items()}


def main() -> None:
    args = flags(__doc__).parse_args()
    results = Results(args.output_dir, "swaps")
    results.run("swaps", 0, agreement, Draw(args.data, 0))
    results.run("pure noise", 0, false_alarms, Draw(args.data, 0))
    results.report([block_table(results, "swaps", [EQUAL, "sentences"]), block_table(results, "pure noise", [FLAGGED])])


if __name__ == "__main__":
    main()
