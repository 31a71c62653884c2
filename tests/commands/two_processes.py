"""Call `train` or `debias` on two processes, and return the scores of the model that each ends with."""

import json
import os
import sys
from pathlib import Path

import card_hf
from tests.processes import launch


def scores_by_process(function, arguments, texts, folder):
    launch(2, __file__, function.__name__, json.dumps(arguments, default=str), *texts, cwd=folder)
    return [json.loads((folder / f"scores{rank}.json").read_text()) for rank in range(2)]


if __name__ == "__main__":
    name, arguments, *texts = sys.argv[1:]
    result = getattr(card_hf, name)(**json.loads(arguments))
    Path(f"scores{os.environ['RANK']}.json").write_text(json.dumps(result.scorer.score(None, texts)))
