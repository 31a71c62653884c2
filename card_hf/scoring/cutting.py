"""Drop what a model's window cannot reach before tokenising, which takes some hundred bytes for each character."""

from transformers import PreTrainedTokenizerBase

# More than any natural text has.
CHARACTERS_PER_TOKEN = 16
# The tokens next to a cut may differ from the whole text's.
SPARE_TOKENS = 256


def within_reach(text: str, tokenizer: PreTrainedTokenizerBase, window: int, *, keeps_start: bool) -> str:
    """The text's start or end, with more tokens than the window holds. A text that is not far longer stays whole."""
    wanted = window + SPARE_TOKENS
    size = CHARACTERS_PER_TOKEN * wanted
    while 2 * size < len(text):
        # At a space if there is one, since where a run of digits or letters starts decides all of its tokens.
        if keeps_start:
            part = text[:size]
        else:
            space = text.rfind(" ", len(text) - 2 * size, len(text) - size)
            part = text[space if space >= 0 else -size :]
        if len(tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]) > wanted:
            return part
        size *= 4
    return text
