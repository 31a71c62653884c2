import pytest
from transformers import AutoTokenizer

from card_hf.scoring.reading import within_reach
from tests import tiny

PROSE = " ".join(tiny.TEXTS)[:30_000]


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
@pytest.mark.parametrize("keeps_start", [True, False])
def test_the_cut_text_has_the_whole_texts_tokens_in_the_window(backbone, kind, keeps_start):
    tokenizer, kept = AutoTokenizer.from_pretrained(backbone(kind)), slice(48) if keeps_start else slice(-48, None)
    assert len(within_reach(PROSE, tokenizer, 48, keeps_start=keeps_start)) < 6000
    for text in ("Rest.", PROSE, f"{' ' * 20_000}Rest well.{' ' * 20_001}", PROSE.replace(" ", "")):
        part = within_reach(text, tokenizer, 48, keeps_start=keeps_start)
        whole, cut = tokenizer([text, part], add_special_tokens=False, verbose=False).input_ids
        assert cut[kept] == whole[kept]
