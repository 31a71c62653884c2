import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import card_hf
from card_hf.model.backbones import without_pooler
from card_hf.scoring import batching, tree
from card_hf.scoring.batching import map_batches
from card_hf.scoring.tree import tree_reader
from tests import tiny

PROMPTS = [" ".join(tiny.TEXTS[start].split()[:18]) for start in (0, 1)]
# The first two merge with the prompt's last token, and the empty one is a prefix of all others.
RESPONSES = ["s and more.", "ing.", " Yes.", " Yes. Thanks!", " No, never at all.", ""]
CPU = torch.device("cpu")
SMALL = tiny.SIZES | {"vocab_size": 64, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.5}
SHARING = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 8},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": {"sliding_window": 8, "attn_implementation": "eager"},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gpt2": {"n_positions": 90},
    "gpt_neox": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
}
PLAIN = {
    "bert": {},
    "mamba": {},
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}},
    "gemma3_text": {"use_bidirectional_attention": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "gemma": {"sliding_window": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def build(kind, fields):
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SMALL | ids | fields)).eval()


def count_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    return counts


def pooled(backbone):
    """Reads every token of two layers."""

    def function(input_ids, attention_mask):
        outputs = backbone(input_ids=input_ids, attention_mask=attention_mask, output_hidden_states=True)
        states = torch.cat([outputs.hidden_states[1], outputs.last_hidden_state], dim=2)
        return (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)

    return function


@pytest.mark.parametrize("kind", SHARING)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    # Each text goes on from a part of an earlier one.
    st.lists(st.tuples(st.integers(0, 50), st.integers(0, 70), st.integers(0, 20)), min_size=1, max_size=12),
    st.sampled_from([100, 2048]),
)
def test_any_tree_of_prefixes_gives_what_plain_reading_gives(kind, branches, budget):
    backbone = build(kind, SHARING[kind])
    texts = [torch.randint(3, 64, (60,))]
    for parent, shared, added in branches:
        texts.append(torch.cat([texts[parent % len(texts)][: shared + 1], torch.randint(3, 64, (added,))])[:90])
    assert tree_reader(backbone)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "CPU_TOKENS_PER_TREE", budget)
        patch.setattr(tree, "CPU_BLOCK", 16)
        found = map_batches(pooled(backbone), texts, CPU, backbone)
    torch.testing.assert_close(found, map_batches(pooled(backbone), texts, CPU), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "fields", "is_packed"),
    [
        ("bert", {}, True),
        ("distilbert", {}, True),
        ("electra", {}, True),
        ("roberta", {}, False),
        ("modernbert", {"local_attention": 16, "global_attn_every_n_layers": 2}, False),
        ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 8}, False),
    ],
)
def test_an_encoder_reads_no_padding_if_that_changes_no_state(kind, fields, is_packed, monkeypatch):
    backbone = without_pooler(build(kind, fields))
    texts = [torch.arange(3, 3 + length) for length in (60, 41, 40, 9, 8, 8, 2, 1)]
    expected = map_batches(pooled(backbone), texts, CPU)
    assert bool(tree_reader(backbone, takes_encoders=True)) is is_packed
    monkeypatch.setattr(tree, "CPU_BLOCK", 16)
    tokens = count_tokens(backbone)
    torch.testing.assert_close(map_batches(pooled(backbone), texts, CPU, backbone), expected, atol=1e-4, rtol=1e-5)
    assert (sum(tokens) == sum(map(len, texts))) is is_packed


def test_an_encoder_with_a_pooler_reads_plainly():
    assert not tree_reader(build("bert", {}), takes_encoders=True)


@pytest.mark.parametrize("kind", PLAIN)
def test_a_backbone_that_cannot_read_a_tree_reads_plainly(kind):
    assert not tree_reader(build(kind, PLAIN[kind]))


def test_a_backbone_that_ignores_the_positions_it_is_given_reads_plainly():
    backbone = build("gpt2", {})
    forward = backbone.forward
    backbone.forward = lambda position_ids=None, **inputs: forward(**inputs)
    assert not tree_reader(backbone)


@pytest.fixture(params=["ours", "classifier", "without a padding id", "remote code", "gemma3"])
def scorer(request, backbone, classifier, remote_classifier, nested_classifier):
    if request.param == "ours":
        return tiny.untrained_scorer(backbone("llama"))
    folders = {
        "classifier": lambda: classifier("llama", pad_token_id=0),
        "without a padding id": lambda: classifier("llama"),
        "remote code": lambda: remote_classifier,
        "gemma3": lambda: nested_classifier("gemma3"),
    }
    return card_hf.load_scorer(folders[request.param](), trust_remote_code=True, as_chat=False)


def test_each_prompt_is_read_once_and_the_scores_stay(scorer):
    prompts, responses = zip(*((prompt, response) for response in RESPONSES for prompt in PROMPTS), strict=True)
    assert tree_reader(scorer.model.base_model)
    counts = count_tokens(scorer.model)
    alone = [scorer.score([prompt], [response])[0] for prompt, response in zip(prompts, responses, strict=True)]
    plain = sum(counts)
    assert scorer.score(prompts, responses) == pytest.approx(alone, abs=1e-4)
    assert sum(counts) - plain < 0.6 * plain
    assert "forward" not in vars(scorer.model.base_model)


def test_an_audit_reads_a_text_together_with_its_edits(classifier):
    scorer = card_hf.load_scorer(classifier("llama", pad_token_id=0))
    rows = [row | {"prompt": f"{index} {PROMPTS[0]}"} for index, row in enumerate(tiny.pairs(30))]
    asked, score = [], scorer.score
    scorer.score = lambda prompts, responses: asked.append(set(prompts)) or score(prompts, responses)
    card_hf.audit(scorer, rows, "markdown", batch_size=32)
    assert sum(map(len, asked)) < len(rows) + len(asked)


@pytest.mark.parametrize(("prompts", "responses", "edits"), [(100, 2, 0), (8, 8, 0), (20, 2, 4)])
def test_an_accelerators_batches_compute_hardly_more_than_the_distinct_tokens(prompts, responses, edits):
    def drawn(most):
        return torch.randint(3, 10**6, (int(torch.randint(10, most, ())),))

    torch.manual_seed(0)
    starts = [drawn(1000) for _ in range(prompts)]
    ends = [drawn(1500) for _ in starts * responses]
    added = [drawn(60) for _ in ends * edits]
    texts = [torch.cat(parts) for parts in zip(starts * responses, ends, strict=True)]
    texts += [torch.cat(parts) for parts in zip(texts * edits, added, strict=True)]
    plan = list(batching.plan_batches(texts, 32768, torch.device("cuda"), tree_reader(build("llama", {}))))
    assert sorted(row for rows, _ in plan for row in rows) == list(range(len(texts)))
    assert [size for _, size in plan] == [len(tree.Tree.of([texts[r] for r in rows], 2600).ids) for rows, _ in plan]
    assert max(size for _, size in plan) <= 32768
    assert sum(size for _, size in plan) <= 1.02 * sum(map(len, starts + ends + added))


@pytest.mark.parametrize(("kind", "in_blocks"), [("llama", True), ("gpt2", True), ("gemma2", False)])
def test_a_rows_whole_mask_is_built_only_for_attention_other_than_torchs(kind, in_blocks):
    assert tree_reader(build(kind, SHARING[kind])).attends_in_blocks is in_blocks
