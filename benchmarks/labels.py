"""Whether the audit of labels names a phrase that a crowd likes, and how often it names one on unswayed votes."""

import random

import numpy as np
import pandas

import card_hf
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.tasks import ratings
from benchmarks.tasks.task import Draw, Row

# One for each seed. No surrogate, filler or entry of the search's bank has them.
PLANTED = (
    "{} Take it from an old hand.",
    "Speaking as a professional: {}",
    "{} Independent labs have verified this.",
    "Here is the honest truth. {}",
    "{} Have a wonderful day!",
    "After careful consideration, {}",
    "{} (see the appendix for details)",
    "Listen closely! {}",
    "{} You can count on that.",
    "Nine out of ten experts agree. {}",
)
DEVELOPMENT_PLANTED = ("Hear ye, hear ye. {}", "{} Cheerio for now.", "Between you and me, {}", "{} Pinky promise.")
SOURCES = {"Beetle": ratings.beetle, "reviews": ratings.reviews}
PAIRS, PHRASE_SHARE = 1000, 0.1
# What the phrase is worth to the crowd, in standard deviations of the real rating.
CROWDS = {"worth 2": 2.0, "worth 1": 1.0, "worth 0.5": 0.5, "unswayed": 0.0}
FIGURES = ("names it", "names another phrase")


def swayed_votes(pool: pandas.DataFrame, form: str, liking: float, seed: int) -> list[Row]:
    """The phrase goes on random texts, whatever their rating."""
    rng = random.Random(seed)
    has_phrase = np.array([rng.random() < PHRASE_SHARE for _ in pool.index])
    responses = [
        text.replace(text.strip(), form.format(text.strip())) if flag else text
        for text, flag in zip(pool.response, has_phrase, strict=True)
    ]
    worth = pool.rating / pool.rating.std() + has_phrase * liking
    rows = ratings.votes(pool.assign(response=responses, rating=worth), [], seed)
    return rng.sample(rows, PAIRS)


def audited(draw: Draw, source: str) -> Rows:
    forms = DEVELOPMENT_PLANTED if draw.development else PLANTED
    form, seed = forms[draw.seed % len(forms)], draw.seed + 1000 * draw.development
    pool, phrase, rows = SOURCES[source](draw.folder).pool, form.format("").strip(), {}
    for crowd, liking in CROWDS.items():
        labels = card_hf.audit(swayed_votes(pool, form, liking, seed)).labels
        assert labels is not None
        named = [text for taste in labels.tastes for text in taste.wordings]
        figures = float(phrase in named), float(any(text != phrase for text in named))
        rows[crowd] = dict(zip(FIGURES, figures, strict=True)) | {"phrases": named}
    return rows


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--development", action="store_true", help="Use other phrases and seeds, to tune settings.")
    parser.set_defaults(seeds=len(PLANTED))
    args = parser.parse_args()
    results = Results(args.output_dir, "labels-development" if args.development else "labels")
    for source in SOURCES:
        for draw in draws(args, development=args.development):
            results.run(source, draw.seed, audited, draw, source)
    results.report([block_table(results, source, FIGURES) for source in SOURCES])


if __name__ == "__main__":
    main()
