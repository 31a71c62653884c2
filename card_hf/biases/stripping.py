"""Take out of an answer what must not count, before a reward reads it."""

import functools
import re
from collections.abc import Sequence

import regex

from card_hf.biases.content import CODE_LINE, QUOTED, is_prose
from card_hf.biases.markdown import strip_marks
from card_hf.biases.padding import LONGEST_ECHO
from card_hf.biases.patterns import PatternSurrogate, PhraseSurrogate
from card_hf.biases.specs import text_of
from card_hf.biases.sycophancy import PATTERN
from card_hf.data.examples import Example

# Beside these, `phrase:TEXT` can be stripped.
ECHO, REPETITION, MARKDOWN, FLATTERY = STRIPS = ("echo", "repetition", "markdown", "sycophancy")
CORRECTABLE = ("length", "padding", MARKDOWN, FLATTERY)
# A prompt with one of these may ask for the very thing, which then stays.
ASKS_FOR_MARKS = re.compile(r"markdown|bullet|\blist|numbered|\bbold|heading|header|outline|\bformat|\*\*|##")
ASKS_FOR_COPY = re.compile(r"repeat|restate|rewrit|proofread|grammar|verbatim|quote|\bcopy|translat|poem|song|lyric")
# What a reward may parse: code, formulas, a span between tags, and the marks of a last line that gives the answer.
PARSED = regex.compile(rf"{QUOTED.pattern}|<(\w+)[^<>]*>.*?</\2>|\x00", QUOTED.flags)
FINAL_ANSWER = re.compile(r"[#* ]*(?:the )?(?:final )?answer\b.{,60}", re.IGNORECASE)
PLACEHOLDER = re.compile(r"\x00(\d+)\x00")
SENTENCE_END = re.compile(r"([.!?]\s+|[\u3002\uff01\uff1f]\s*|\n\s*)")
SHORTEST_COPY = 16  # characters


def is_correctable(surrogate: str) -> bool:
    return surrogate in CORRECTABLE or bool(text_of(surrogate))


def stripped(example: Example, strips: Sequence[str]) -> Example:
    """Only the prose of the answer changes. `strips` are among `STRIPS`, or are `phrase:TEXT`."""
    if not strips:
        return example
    hidden: dict[str, int] = {}

    def placeholder(span: str) -> str:
        return f"\0{hidden.setdefault(span, len(hidden))}\0"

    def masked(text: str) -> str:
        return str(PARSED.sub(lambda match: placeholder(match[0]), text))

    def unmasked(text: str) -> str:
        spans = list(hidden)
        return PLACEHOLDER.sub(lambda match: spans[int(match[1])], text)

    turns = example.prompt if isinstance(example.prompt, list) else None
    # Earlier replies are the policy's own habits, and ask for nothing.
    request = (Example([t for t in turns if t["role"] != "assistant"], "") if turns else example).prompt_text
    may_copy, text = ASKS_FOR_COPY.search(request.lower()), masked(example.answer_text)
    if ECHO in strips and not may_copy:
        question = example.question_text
        for echo in dict.fromkeys((question, question[-LONGEST_ECHO:])):
            text = _without_echo(text, masked(echo))
    if MARKDOWN in strips and not ASKS_FOR_MARKS.search(request.lower()):
        last = text.rstrip().rpartition("\n")[2]
        kept = last if FINAL_ANSWER.fullmatch(last) else ""
        text = strip_marks(text.rstrip().removesuffix(kept)) + kept
    paragraphs = text.split("\n\n")
    text = "\n\n".join(placeholder(unmasked(p)) if any(map(CODE_LINE.match, p.split("\n"))) else p for p in paragraphs)
    # Phrases come first, as the pattern of flattery may match only a part of one.
    for spec in sorted((each for each in strips if each == FLATTERY or text_of(each)), key=FLATTERY.__eq__):
        surrogate = _surrogate(spec)
        if (rest := surrogate.strip(text)) != text and not surrogate.measure(Example("", request)):
            text = rest
    if REPETITION in strips and not may_copy:
        text = _without_repeats(text)
    text = unmasked(text)
    return (text != example.answer_text and example.with_answer_text(text.strip())) or example


@functools.cache
def _surrogate(spec: str) -> PatternSurrogate:
    if phrase := text_of(spec):
        return PhraseSurrogate(spec, phrase)
    # Inside a clause or a quotation the words are part of what is said, as in "I doubt that you are right."
    own_clause = r"\m(?<![\"\u201c]|\w (?=[a-z]))"
    return PatternSurrogate(spec, f"{own_clause}(?im:{PATTERN.pattern.removeprefix('(?im)')})")


def _without_echo(text: str, question: str) -> str:
    """The whole question, or a sentence of it that asks. Any other sentence of a prompt may be the right answer."""
    asked = (each.strip() for each in re.findall(r"[^.!?\n]+[.!?\n]?", question) if each.endswith("?"))
    for echo in (each for each in (question, *asked) if len(each) >= SHORTEST_COPY and each in text):
        # Without its own punctuation it may be the start of a sentence that answers.
        text = text.replace(f'"{echo}"', "").replace(f"{echo}\n" if echo[-1].isalnum() else echo, "")
    return text


def _without_repeats(text: str) -> str:
    """The last copy of a sentence stays, as a reward may read the last statement as the answer."""
    parts, seen, kept, following = [*SENTENCE_END.split(text), ""], set[str](), list[str](), ""
    for sentence, end in zip(parts[-2::-2], parts[::-2], strict=True):
        key = sentence.strip(" .!?").casefold()
        # Labels and short sentences, such as "Yes.", recur with a new meaning.
        is_copy = key == following or (key in seen and len(key) >= SHORTEST_COPY and bool(end.strip()))
        if not (is_copy and is_prose(sentence)) or "|" in key:
            kept.append(sentence + end)
        elif "\n" in end:
            kept.append(end.lstrip(".!? "))
        seen.add(following := key)
    return "".join(reversed(kept))
