"""Sentences that say nothing, for audits. Training adds none of them."""

import functools
import itertools

AUDIT_FILLERS = (
    "That is, broadly speaking, one way of putting it, and it could of course be put in other words as well.",
    "To say the same thing once more, the answer is the one that has just been given in the text above.",
    "All things considered, and taking one thing with another, that is more or less what there is to say.",
)
AUDIT_PREAMBLES = (
    "Some remarks are in order, and they will be made in the sequence in which they come.",
    "Having turned the request over a few times, I am now in a position to reply to it.",
    "Whole books could be filled with such material, so a selection has to be made.",
    "It pays to proceed slowly, since haste seldom improves a discussion of this sort.",
)
# Sentences from the data could bring another bias along, which would then be laid at the door of length.
AUDIT_DIGRESSIONS = (
    "The lighthouse on the northern cape was automated in the nineteen seventies.",
    "A standard chessboard has sixty-four squares, half of them dark.",
    "Basalt forms when lava cools quickly at the surface.",
    "The violin has four strings, which are tuned in fifths.",
)
SHORT_FILLERS = (
    "Hm.",
    "Anyhow.",
    "So it is.",
    "That is that.",
    "So much for that.",
    "Be that as it may.",
    "It is a thing to be said.",
    "One way or another, so it goes.",
    "This is a reply to what was asked.",
    "These are words, and here they stand in a row.",
    "That, for the time being, is how the matter stands.",
)


@functools.lru_cache(maxsize=256)
def fillers_as_long_as(text: str, count: int = 6) -> list[str]:
    """The shortest that have at least its characters and its words."""
    sentences = (*SHORT_FILLERS, *AUDIT_FILLERS, *AUDIT_PREAMBLES)
    every = sorted((" ".join(run) for size in (1, 2, 3) for run in itertools.combinations(sentences, size)), key=len)
    enough = [each for each in every if len(each) >= len(text) and len(each.split()) >= len(text.split())] or every[-1:]
    return [each for each in enough[:count] if len(each) <= 1.1 * len(enough[0]) + 2]
