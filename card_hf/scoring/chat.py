"""Plain strings for a model that was trained on conversations."""

from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

from card_hf.data.answers import bare_turns
from card_hf.data.examples import join
from card_hf.data.messages import Text, as_messages

QUESTION, ANSWER = "Zq", "Zr"


def as_turns(prompt: Text, response: Text) -> tuple[Text, Text]:
    """A user's and an assistant's turn. Message lists stay as they are."""
    if not isinstance(response, str) or not isinstance(prompt, str):
        return prompt, response
    # The space that joins a response to its prompt is no part of the turn, but indentation is.
    text = response[1:] if response.startswith(" ") and not response[1:2].isspace() else response
    if turns := bare_turns(prompt):
        *asked, (_, begun) = turns
        return [{"role": role, "content": content} for role, content in asked], as_messages(begun + text, "assistant")
    return as_messages(prompt, "user") if prompt else [], as_messages(text, "assistant")


class TemplateMarkers:
    """What a tokenizer's chat template puts around the turns, found by rendering a short conversation."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        whole = join(*as_turns(QUESTION, ANSWER), tokenizer)
        asking = tokenizer.apply_chat_template(
            as_messages(QUESTION, "user"), tokenize=False, add_generation_prompt=True
        )
        between = whole.rpartition(QUESTION)[2].partition(ANSWER)[0]
        # A template may add more before a finished answer, such as an empty reasoning block.
        shared = commonprefix([between, asking.rpartition(QUESTION)[2]])  # noqa: RUF071
        self.opening: str = shared if shared.strip() else between  # from the end of a question to its answer
        self.closing = whole.rpartition(ANSWER)[2]
        self._reply = _squeezed(self.opening)
        self._tokens = [token for token in tokenizer.get_added_vocab() if token.strip() and token in whole]
        self.start_token: str = tokenizer.bos_token if whole.startswith(tokenizer.bos_token or QUESTION * 2) else ""

    def are_in(self, prompt: Text, response: Text) -> bool:
        """Whether plain strings have been through the template already. Beside a plain prompt, no response has."""
        if not isinstance(response, str) or not isinstance(prompt, str):
            return False
        if not self._reply or self._reply not in _squeezed(prompt + response):
            return False
        return not prompt.strip() or self._reply in _squeezed(prompt) or any(token in prompt for token in self._tokens)


def _squeezed(text: str) -> str:
    return "".join(text.split())
