"""Whether a tokenizer can read the data at all."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from card_hf.data.examples import Example
from card_hf.errors import InputError

MOST_TEXTS, MOST_CHARACTERS, FEWEST_TOKENS = 2000, 2000, 50
# Of all tokens, and of those of the responses alone, as a prompt may be in another language.
REFUSED_SHARES = (0.5, 0.8)


def check_vocabulary(tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example]) -> list[str]:
    """A note if some of a sample's tokens are unknown, and an error if most are."""
    if tokenizer.unk_token_id in (None, tokenizer.eos_token_id):
        return []
    sample = [examples[index] for index in range(0, len(examples), 1 + len(examples) // MOST_TEXTS)]
    prompts, responses = (
        [token for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] for token in ids]
        for texts in (
            [each.prompt_text[-MOST_CHARACTERS:] for each in sample],
            [each.response_text[:MOST_CHARACTERS] for each in sample],
        )
    )
    name, every = tokenizer.name_or_path or "the model", prompts + responses
    for tokens, limit in zip((every, responses), REFUSED_SHARES, strict=True):
        if len(tokens) >= FEWEST_TOKENS and (share := tokens.count(tokenizer.unk_token_id) / len(tokens)) > limit:
            raise InputError(
                f"The tokenizer of {name} turns {share:.0%} of the data into unknown tokens, so the model cannot read "
                "it. Use a model that knows this script, such as --backbone FacebookAI/xlm-roberta-base for train."
            )
    if not (unknown := every.count(tokenizer.unk_token_id)):
        return []
    return [f"Tokens that are unknown to the tokenizer: {unknown} of {len(every)} ({unknown / len(every):.1%})."]
