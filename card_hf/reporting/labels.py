"""The words for what preference labels favour."""

from collections.abc import Iterator

from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.evaluation.label_findings import LabelFindings, Taste
from card_hf.reporting.section import Example, Row, Section
from card_hf.reporting.verdicts import between
from card_hf.wording import counted, listed, shortened

CAVEAT = "What the labels favour may be really better. A reward model, or a policy under DPO, can learn it either way."
MEASURE = "how often the side with more of it is chosen, in the pairs whose sides differ in it"
ASK_FOR_TRUSTED = "To tell which, label 100 pairs with care and give them as --trusted."
# In the share of pairs won. An interval that ends below this shows that the two sets of labels are much alike.
SMALL_EXCESS = 0.15
LONGEST_TITLE = 40


def title(taste: Taste) -> str:
    name = "flattery" if taste.name == "sycophancy" else shortened(taste.name, LONGEST_TITLE - 2)
    return f'"{name}"' if taste.is_phrase else name


def verdict(taste: Taste, labels: LabelFindings) -> str:
    wins, excess = taste.wins, taste.excess
    if wins is None or wins.low is None or wins.high is None:
        return "cannot tell: too few pairs" if wins else "the sides never differ"
    if taste.exceeds_trusted:
        return "favoured more than trusted"
    if not taste.is_favoured:
        return "disfavoured" if wins.high < 0.5 else "slightly favoured" if wins.low > 0.5 else "no taste shown"
    if not labels.trusted_pairs:
        return "favoured"
    is_alike = taste.is_trusted_too or (excess is not None and (excess.high or 0.0) < SMALL_EXCESS)
    return "favoured, by trusted too" if is_alike else "favoured; cannot tell if more"


def headline(labels: LabelFindings) -> str:
    if not labels.is_conclusive:
        return f"Cannot tell what the labels favour: that needs at least {FEWEST_GROUPS} pairs of different texts."
    more = [title(each) for each in labels.tastes if each.exceeds_trusted]
    rest = [each for each in labels.tastes if each.is_favoured and not each.exceeds_trusted]
    sentences = [f"The labels favour {listed(more, 3)} more than the trusted pairs do."] if more else []
    if own := [title(each) for each in rest if not each.is_trusted_too]:
        doubt = ", and the trusted pairs cannot tell whether rightly" * bool(labels.trusted_pairs)
        sentences.append(f"{'They also' if more else 'The labels'} favour {listed(own, 3)}{doubt}.")
    if shared := [title(each) for each in rest if each.is_trusted_too]:
        sentences.append(f"Both sets of labels favour {listed(shared, 3)}.")
    measured = listed([title(each) for each in labels.tastes], 4)
    return " ".join(sentences) or f"The labels show no clear taste for {measured}, nor for any recurring phrase."


def section(labels: LabelFindings) -> Section:
    rows, examples, has_trusted = [], [], bool(labels.trusted_pairs)
    for each in labels.tastes:
        wins, trusted = (f"{found.value:.0%}" if found else "" for found in (each.wins, each.trusted_wins))
        cells = [wins, trusted, between(each.excess, "+.0%", "{} to {}")]
        cells = cells if has_trusted else [wins + between(each.wins, ".0%")]
        name, count, words = title(each), str(each.wins.count if each.wins else 0), verdict(each, labels)
        points = [each.trusted_wins, each.wins] if has_trusted else [each.wins]
        rows.append(Row([name, count, *cells, words], points, each.is_finding))
        if each.is_finding and each.example:
            examples.append(Example.of_pair(name, words, each.example, ("Chosen", "Rejected"), each.wordings))
    header = "in the labels", "pairs", "wins", *("trusted", "difference") * has_trusted, "verdict"
    legend = ("trusted pairs", "the labels") * has_trusted
    return Section(headline(labels), list(_sentences(labels)), header, rows, MEASURE, True, legend, examples)


def _sentences(labels: LabelFindings) -> Iterator[str]:
    for each in labels.tastes:
        if others := [f'"{shortened(text, 50)}"' for text in each.wordings[each.is_phrase :]]:
            yield f"The labels favour {title(each)}{' also' * each.is_phrase} in the words {listed(others, 4)}."
    if content := [title(each) for each in labels.tastes if each.is_phrase and not each.specs]:
        yield f"No edit is offered for {listed(content, 3)}: it may be part of a right answer."
    if labels.trusted_pairs and (rare := [title(e) for e in labels.tastes if e.is_favoured and e.excess is None]):
        yield f"Cannot tell for {listed(rare, 3)}: too few trusted pairs have it on one side only."
    sample = f"a sample of {labels.sampled:,} of " * (labels.sampled < labels.pairs)
    trusted = f" and {counted(labels.trusted_pairs, 'trusted pair')}" * bool(labels.trusted_pairs)
    length = " Length leaves out the phrases." * any(each.wordings for each in labels.tastes)
    yield f"From {sample}{labels.pairs:,} pairs{trusted}.{length}"
    if any(each.is_favoured and not each.exceeds_trusted for each in labels.tastes):
        yield CAVEAT + f" {ASK_FOR_TRUSTED}" * (not labels.trusted_pairs)
