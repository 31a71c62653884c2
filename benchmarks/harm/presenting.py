"""The tables of the benchmark of harm. A figure is a mean over seeds, with its standard error."""

import statistics
from collections.abc import Callable, Sequence

from benchmarks.harm import reading, runs
from benchmarks.harm.cells import BLOCKS, CLEAN, FILLER, PLANTED
from benchmarks.harness.experiment import Results, column
from benchmarks.harness.tables import block_table, cell, markdown

OURS = (runs.SOURCE, runs.DEFAULT, "padding", "length", runs.LINEAR_FIT, runs.WITH_TRUSTED, runs.WITH_PICKED)
TRAINERS = ("TRL", "trainer, auto", "trainer, padding", "trainer, trusted", "vanilla", "train", "train, trusted")
# By method: its title and its baseline.
OVERVIEW = {
    "train": ("`train`", "vanilla"),
    "train, trusted": ("`train`, 100 trusted pairs", "vanilla"),
    "trainer, auto": ("`CardRewardTrainer`", "TRL"),
    "trainer, trusted": ("`CardRewardTrainer`, 100 trusted pairs", "TRL"),
    runs.DEFAULT: ("`debias`", runs.SOURCE),
    **{own: (f"`debias`, {own}", runs.SOURCE) for own in (runs.WITH_TRUSTED, runs.WITH_PICKED)},
    **{own: (f"`debias --surrogate {own}`", runs.SOURCE) for own in ("padding", "length")},
    **{own: (f"peer: {own}", runs.SOURCE) for own in runs.PEERS},
}


def by_cell(results: Results, methods: Sequence[str], figure: str = CLEAN) -> str:
    found = {name: own for name in BLOCKS if (own := results.runs(name)).keys() & set(methods)}
    rows = [[name, *(cell(own[m], figure) if m in own else "" for m in methods)] for name, own in found.items()]
    return markdown(["texts, source, the crowd's taste", *methods], rows)


def overview(results: Results) -> str:
    """Each method's change from its baseline, over the cells in which it ran."""
    rows = []
    for method, (title, baseline) in OVERVIEW.items():
        found = [own for own in map(results.runs, BLOCKS) if method in own]
        clean, planted, filler = (
            [_mean(own, method, figure) - _mean(own, baseline, figure) for own in found]
            for figure in (CLEAN, PLANTED, FILLER)
        )
        figures = (f"{each:+.3f}" for each in (statistics.fmean(clean), min(clean), statistics.fmean(planted)))
        rows += [[title, str(len(found)), *figures, f"{statistics.fmean(filler):+.2f}"]]
    return markdown(
        ["change from no debiasing", "cells", f"{CLEAN}, mean", "worst cell", f"{PLANTED}, mean", FILLER], rows
    )


def planted(results: Results) -> str:
    """The oracle is the source whose crowd liked nothing."""
    rows = []
    for name, (data, strength, crowd) in BLOCKS.items():
        own, oracle = results.runs(name), results.runs(f"{data}, {strength}, nothing")
        if crowd in ("markdown", "a phrase") and runs.SOURCE in own and runs.SOURCE in oracle:
            three = own[runs.SOURCE], own[runs.DEFAULT], oracle[runs.SOURCE]
            source, ours, best = (statistics.fmean(column(each, PLANTED)) for each in three)
            rows.append([name, *(cell(each, PLANTED) for each in three), f"{(ours - source) / (best - source):.0%}"])
    return markdown([PLANTED, runs.SOURCE, runs.DEFAULT, "oracle", "share of the way"], rows)


def headlines(results: Results) -> str:
    rows = []
    for method in (runs.WITH_TRUSTED, runs.WITH_PICKED):
        every = [
            (figures[runs.SAYS_TRUER], figures[PLANTED] - own[runs.SOURCE][seed][PLANTED])
            for own in map(results.runs, BLOCKS)
            for seed, figures in own.get(method, {}).items()
        ]
        gains = [gain for says_truer, gain in every if says_truer]
        rows.append([method, str(len(every)), str(len(gains)), str(sum(gain <= 0 for gain in gains))])
    return markdown(["", "runs", 'that say "truer"', "of which are not"], rows)


def _mean(found: dict[str, dict[int, dict[str, float]]], method: str, figure: str) -> float:
    return float(statistics.fmean(column(found[method], figure)))


TABLES: dict[str, Callable[[Results], str]] = {
    "harm": overview,
    "harm, cells": lambda results: by_cell(results, OURS),
    "harm, planted": planted,
    "harm, headlines": headlines,
    "harm, tokens": lambda results: block_table(results, reading.BLOCK, [reading.RATIO]),
    "harm, trainers": lambda results: by_cell(results, TRAINERS),
    "harm, trainers, planted": lambda results: by_cell(results, TRAINERS, PLANTED),
}
