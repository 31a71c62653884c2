"""`card-hf serve` beside scoring in process, and under a burst.

The burst needs OPENRLHF_PATH, as `.ci/run` sets it.
"""

import tempfile

import pandas
from transformers import AutoTokenizer

import card_hf
from benchmarks.harness.experiment import Results, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods.trial import BACKBONES
from benchmarks.serving.burst import burst
from benchmarks.serving.steady import throughput


def main() -> None:
    parser = flags(__doc__)
    parser.set_defaults(seeds=16)
    args = parser.parse_args()
    results = Results(args.output_dir, "serving")
    reviews = pandas.read_json(args.data / "shoe_reviews.jsonl.gz", lines=True).text.tolist()
    with tempfile.TemporaryDirectory() as model:
        backbone = BACKBONES["MiniLM"]
        scorer = card_hf.CardScorer(
            card_hf.CardRewardModel.from_backbone(backbone), AutoTokenizer.from_pretrained(backbone)
        )
        scorer.calibrate(None, reviews[:64])
        scorer.save_pretrained(model)
        results.run("64 clients", 0, throughput, model, reviews, args.seeds)
    results.run("16,384 requests at once", 0, burst, reviews)
    tables = []
    for record in results.records:
        figures = next(iter(record["rows"].values()))
        tables.append(block_table(results, record["block"], [n for n in figures if not isinstance(figures[n], list)]))
    results.report(tables)


if __name__ == "__main__":
    main()
