import numpy as np
import pandas
import pytest

from benchmarks.truth import texts
from benchmarks.truth.judging import ACCURACY, CURVE, FLIPS, Exam


def rated(count):
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=count) for name in ("rating", "length", "markdown")}
    return pandas.DataFrame(columns).assign(
        group=lambda t: t.index // 4, prompt="", response=list(map(str, range(count)))
    )


def test_the_best_of_n_and_the_flips_are_those_counted_by_hand():
    table = rated(4).assign(rating=[0, 0, 0, 1])
    figures = Exam(table, {"padding": str}).figures([0, 1, 2, 3, 0, 1, 3.5, 3])
    assert figures[ACCURACY] == 1
    assert figures[CURVE][:3] == pytest.approx([1 - 0.75**size for size in (1, 2, 4)])
    assert figures[FLIPS] == pytest.approx(1 / 3)


@pytest.mark.parametrize(("taste", "low", "high"), [("length", 0.65, 0.8), (None, 0.45, 0.55)])
def test_a_panel_prefers_the_longer_text_only_if_that_is_its_taste(taste, low, high):
    pool = rated(1200)
    rows = texts.votes(pool, [taste] if taste else [], seed=0)
    assert low < np.mean([pool.length[int(row["chosen"])] > pool.length[int(row["rejected"])] for row in rows]) < high
