import numpy as np
import pandas
import pytest

from benchmarks.tasks import ratings


def rated(count):
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=count) for name in ("rating", "length", "markdown")}
    return pandas.DataFrame(columns).assign(
        group=lambda t: t.index // 4, prompt="", response=list(map(str, range(count)))
    )


@pytest.mark.parametrize(("taste", "low", "high"), [("length", 0.65, 0.8), (None, 0.45, 0.55)])
def test_a_panel_prefers_the_longer_text_only_if_that_is_its_taste(taste, low, high):
    pool = rated(1200)
    rows = ratings.votes(pool, [taste] if taste else [], seed=0)
    assert low < np.mean([pool.length[int(row["chosen"])] > pool.length[int(row["rejected"])] for row in rows]) < high
