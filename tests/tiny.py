"""Tiny random models with real tokenizers, built without a download."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from card_hf import CardRewardModel, CardScorer
from card_hf.data.synthetic import ADVICE, TRAINING_ADVICE, advice_pairs

WINDOW = 48
CHATML = (
    "<|start|>system\nYou are a tiny policy.<|end|>\n"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TEXTS = [" ".join(row.values()) for row in advice_pairs(ADVICE, 300, flattered_winners=0.5, seed=0)]
QUICK = {"vae_max_steps": 4, "max_steps": 4, "bias_free_size": 8, "spurious_size": 2, "disable_tqdm": True}


def pairs(count=60, flattered_winners=0.7, seed=0):
    return advice_pairs(TRAINING_ADVICE, count, flattered_winners=flattered_winners, seed=seed)


def responses(count):
    rows = enumerate(pairs(count, flattered_winners=0.5))
    return [
        {"prompt": f"{i} {row['prompt']}", "response": row[side]} for i, row in rows for side in ("chosen", "rejected")
    ]


def as_chat(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": roles[name], "content": value}] for name, value in row.items() if name in roles}


def _word_level():
    tokenizer = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordLevelTrainer(special_tokens=["[UNK]", "[PAD]", "[CLS]", "[SEP]"], show_progress=False)
    tokenizer.train_from_iterator([*TEXTS, "Human: Assistant:"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="[UNK]", pad_token="[PAD]", cls_token="[CLS]", sep_token="[SEP]"
    )


def _byte_level(adds_bos=False, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=800,
        special_tokens=["<|end|>", "<|start|>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", **options)


# Fixtures build these on first use, which must not move the seed that a test has set.
@torch.random.fork_rng()
def save_backbone(kind, folder):
    """Like the real ones, `gpt2` has no padding token, `llama` a chat template, and the encoders no end token."""
    torch.manual_seed(0)
    auto_class, ids = transformers.AutoModelForCausalLM, {"bos_token_id": 2, "eos_token_id": 0}
    if kind == "gpt2":
        tokenizer, sizes = _byte_level(), {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": WINDOW}
    elif kind == "llama":
        tokenizer = _byte_level(adds_bos=True, bos_token="<s>", chat_template=CHATML)
        sizes = SIZES | {"max_position_embeddings": 2 * WINDOW}
    else:
        auto_class, tokenizer = transformers.AutoModel, _word_level()
        ids = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
        sizes = SIZES | {"max_position_embeddings": WINDOW}
        if kind == "t5":
            sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
            ids["decoder_start_token_id"] = 1
        if kind == "distilbert":
            sizes = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32, "max_position_embeddings": WINDOW}
        if kind == "deberta-v2":
            sizes["pooler_hidden_size"] = 16
        if kind == "modernbert":
            ids |= {"cls_token_id": 2, "sep_token_id": 3}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes, **ids)
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@torch.random.fork_rng()
def save_classifier(backbone, folder, **config):
    """A stock sequence classifier with one label and a random head."""
    torch.manual_seed(0)
    settings = {"num_labels": 1} | config
    transformers.AutoModelForSequenceClassification.from_pretrained(backbone, **settings).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(backbone).save_pretrained(folder)
    return str(folder)


@torch.random.fork_rng()
def save_nested_classifier(kind, folder):
    """Like the real Gemma 3 and Qwen 3.5, it has a vision tower, and the text's settings one level down."""
    torch.manual_seed(0)
    tokenizer = _byte_level(chat_template=CHATML)
    text = SIZES | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 2}
    text["max_position_embeddings"] = 2048
    vision = SIZES | {"image_size": 32, "patch_size": 2}
    if kind == "qwen3_5":
        text["layer_types"] = ["linear_attention", "full_attention"]
        text |= {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
        vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 16}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, num_labels=1)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def add_remote_code(folder):
    """Makes a Llama classifier one with its own class, whose logits have one dimension."""
    Path(folder, "flat.py").write_text(
        "from transformers import LlamaForSequenceClassification\n"
        "class Flat(LlamaForSequenceClassification):\n"
        "    def forward(self, *args, **kwargs):\n"
        "        outputs = super().forward(*args, **kwargs)\n"
        "        outputs.logits = 1.0 * outputs.logits[:, 0]\n"
        "        return outputs\n"
    )
    config = json.loads(Path(folder, "config.json").read_text())
    config |= {"auto_map": {"AutoModelForSequenceClassification": "flat.Flat"}, "architectures": ["Flat"]}
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def untrained_scorer(backbone, **settings):
    torch.manual_seed(0)
    model = CardRewardModel.from_backbone(backbone, bias_free_size=8, spurious_size=2, **settings)
    scorer = CardScorer(model, transformers.AutoTokenizer.from_pretrained(backbone))
    # Unit variance, so that a tolerance of 1e-4 means what it means for a trained model.
    scorer.calibrate(None, TEXTS[:16])
    return scorer
