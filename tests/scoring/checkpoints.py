"""Tiny checkpoints in the layouts that other trainers save, and the scores that those trainers give them."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.scoring.test_classifier import CHATS, PROMPTS, RESPONSES

PAIRS = [(prompt, response.strip()) for prompt, response in zip(PROMPTS, RESPONSES, strict=True)]
LORA = {"target_modules": ["v_proj"], "init_lora_weights": False}
OWN_CODE = """
import torch
from transformers import LlamaModel, LlamaPreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

class Reward(LlamaPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.model = LlamaModel(config)
        self.v_head = torch.nn.Linear(config.hidden_size, 1, bias=False)
        self.register_buffer("gains", torch.linspace(1, 2, config.hidden_size), persistent=False)
        self.post_init()

    def forward(self, input_ids, attention_mask):
        values = self.v_head(self.gains * self.model(input_ids, attention_mask).last_hidden_state)
        return SequenceClassifierOutput(logits=values[range(len(values)), attention_mask.sum(1) - 1])
"""


def exactly(expected):
    return pytest.approx([float(score) for score in expected], abs=1e-5)


def edit_json(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


def edit_tensors(path, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})


def save(model, backbone, folder, **options):
    model.save_pretrained(folder, **options)
    AutoTokenizer.from_pretrained(backbone).save_pretrained(folder)
    return Path(folder)


def chat_texts(folder):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(CHATS, tokenize=False)


def ids_of(folder, texts):
    return AutoTokenizer.from_pretrained(folder)(texts, add_special_tokens=False).input_ids


@torch.no_grad()
def last_states(backbone, token_ids):
    return torch.stack([backbone(torch.tensor([ids])).last_hidden_state[0, -1] for ids in token_ids])


def openrlhf(backbone, folder, prefix="score", **config):
    """Its padding token is its end token."""
    torch.manual_seed(0)
    tensors = load_file(Path(backbone, "model.safetensors"))
    tensors = {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"}
    settings = transformers.AutoConfig.from_pretrained(backbone, pad_token_id=0)
    folder = save(settings, backbone, folder)
    edit_json(folder / "config.json", value_head_prefix=prefix, architectures=["RewardModel"], **config)
    save_file(tensors | {f"{prefix}.weight": torch.randn(1, 16)}, folder / "model.safetensors", {"format": "pt"})
    return folder


def openrlhf_scores(folder, texts, prefix="score"):
    states = last_states(transformers.AutoModel.from_pretrained(folder), ids_of(folder, texts))
    return states @ load_file(folder / "model.safetensors")[f"{prefix}.weight"][0]


def llama_factory(backbone, folder, *, lora=False):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(backbone, pad_token_id=0)
    folder = save(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **LORA)) if lora else model, backbone, folder)
    head = {"v_head.summary.weight": torch.randn(1, 16), "v_head.summary.bias": torch.tensor([0.7])}
    save_file(head, folder / "value_head.safetensors", {"format": "pt"})
    return folder


def llama_factory_scores(folder, token_ids=None):
    """A language model that lacks no weight, under its value head."""
    is_adapter = (folder / "adapter_config.json").exists()
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] if is_adapter else folder
    model, found = AutoModelForCausalLM.from_pretrained(base, output_loading_info=True)
    assert not any(found.values())
    model = PeftModel.from_pretrained(model, folder).get_base_model() if is_adapter else model
    head = load_file(folder / "value_head.safetensors")
    states = last_states(model.base_model, token_ids or ids_of(folder, chat_texts(folder)))
    return states @ head["v_head.summary.weight"][0] + head["v_head.summary.bias"]


def token_classifier(backbone, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForTokenClassification.from_pretrained(backbone, num_labels=1)
    torch.nn.init.constant_(model.score.bias, 0.7)
    return save(model, backbone, folder)


@torch.no_grad()
def token_classifier_scores(folder):
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    return [model(torch.tensor([ids])).logits[0, -1, 0] for ids in ids_of(folder, chat_texts(folder))]


def own_code(backbone, folder, code=OWN_CODE):
    """Like InternLM2's, it is mapped to `AutoModel` alone, and read at a reward token."""
    folder = openrlhf(backbone, folder, "v_head")
    config = json.loads((folder / "config.json").read_text())
    del config["value_head_prefix"]
    config |= {"auto_map": {"AutoModel": "reward.Reward"}, "architectures": ["Reward"], "reward_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "reward.py").write_text(code)
    return folder


def own_code_scores(folder):
    backbone = transformers.LlamaModel.from_pretrained(folder)
    states = last_states(backbone, [[*ids, 1] for ids in ids_of(folder, chat_texts(folder))])
    return (torch.linspace(1, 2, 16) * states) @ load_file(folder / "model.safetensors")["v_head.weight"][0]


def cross_encoder(classifier, folder, lora=None, **options):
    from sentence_transformers import CrossEncoder

    torch.manual_seed(0)
    model = CrossEncoder(classifier, device="cpu", activation_fn=torch.nn.Identity(), **options)
    if lora is not None:
        model.add_adapter(LoraConfig(target_modules=["value"], init_lora_weights=False, **lora))
    model.save_pretrained(str(folder), create_model_card=False)
    return folder


def cross_encoder_scores(folder):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu").predict(PAIRS)


def quantized(classifier, folder, monkeypatch):
    # The kernel for such CPUs computes in bfloat16, and takes no layers as small as these.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForSequenceClassification.from_pretrained(classifier, quantization_config=config, device_map="cpu")
    return save(model, classifier, folder)


def qlora(base, folder):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(base, device_map="cpu")
    get_peft_model(model, LoraConfig(task_type="SEQ_CLS", lora_alpha=0.2, **LORA)).save_pretrained(folder)
    return folder


@torch.no_grad()
def classifier_scores(model, tokenizer_folder):
    token_ids = ids_of(tokenizer_folder, chat_texts(tokenizer_folder))
    return torch.cat([model(torch.tensor([ids])).logits[0] for ids in token_ids])
