"""Run the defaults where a crowd has tastes that nobody names, and judge them by the real ratings of unseen texts."""

import itertools
from pathlib import Path

from benchmarks.harm import reading, runs
from benchmarks.harm.cells import BLOCKS, WEAK, Cell
from benchmarks.harm.presenting import TABLES
from benchmarks.harness.experiment import Results, add_slow_flags, draws, flags


def main() -> None:
    parser = add_slow_flags(flags(__doc__), "trainer")
    parser.add_argument("--sources_dir", type=Path, default=Path("outputs/harm"), help="Can take 15 GB.")
    parser.add_argument("--only", default="", help="Run the blocks whose names have this text, such as beetle.")
    parser.add_argument("--development", action="store_true", help="Judge on development texts, to tune settings.")
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results = Results(args.output_dir, "harm-development" if args.development else "harm")
    args.sources_dir.mkdir(parents=True, exist_ok=True)
    blocks = {name: block for name, block in BLOCKS.items() if args.only in name}
    for draw, (name, block) in itertools.product(draws(args, development=args.development), blocks.items()):
        results.run(name, draw.seed, runs.debiasing, cell := Cell(draw, *block, args.sources_dir))
        if draw.seed < args.trainer_seeds and cell.strength == WEAK and cell.data != "summeval":
            results.run(name, draw.seed, runs.whole_model, cell)
            results.run(name, draw.seed, runs.two_stages, cell)
    if args.only in reading.BLOCK:
        results.run(reading.BLOCK, 0, reading.tokens_read, draws(args)[0])
    results.report([table(results) for table in TABLES.values()])


if __name__ == "__main__":
    main()
