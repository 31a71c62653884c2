"""Our readers against the published code of OpenRLHF and LLaMA-Factory, which cannot be installed beside us."""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, LlamaModel, LlamaPreTrainedModel

from card_hf import Example, load_scorer
from tests.scoring import checkpoints as built
from tests.scoring.checkpoints import exactly
from tests.scoring.test_classifier import CHATS, PROMPTS, RESPONSES


class Absent(ModuleType):
    """Stands for a dependency for GPUs or audio, which the code under test imports and never calls."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


@pytest.fixture
def published(monkeypatch):
    """Imports a trainer's module without its packages' `__init__` files, which would import the whole trainer."""

    def load(variable, name, absent=()):
        if variable not in os.environ:
            pytest.skip(f"needs {variable}, as .ci/run sets it")
        root = Path(os.environ[variable], name.partition(".")[0])
        for folder in [root, *(path.parent for path in root.glob("*/__init__.py"))]:
            package = ModuleType(".".join(folder.relative_to(root.parent).parts))
            package.__path__ = [str(folder)]
            monkeypatch.setitem(sys.modules, package.__name__, package)
        with monkeypatch.context() as patch:
            for dependency in absent:
                module = Absent(dependency)
                module.__spec__ = ModuleSpec(dependency, None)
                patch.setitem(sys.modules, dependency, module)
            return importlib.import_module(name)

    return load


@pytest.mark.parametrize(("as_chat", "prefix"), [(True, "score"), (False, "value_head")])
def test_openrlhfs_own_dataset_and_model_give_our_scores(published, backbone, tmp_path, as_chat, prefix):
    absent = ("deepspeed", "flash_attn.bert_padding", "flash_attn.utils.distributed")
    models = published("OPENRLHF_PATH", "openrlhf.models.model", absent)
    data = published("OPENRLHF_PATH", "openrlhf.datasets.reward_dataset")
    folder = built.openrlhf(backbone("llama"), tmp_path, prefix, normalize_reward=as_chat, mean=0.5, std=2.0)
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|end|>")
    sides = [(chat[:1], chat[1:]) for chat in CHATS] if as_chat else zip(PROMPTS, RESPONSES, strict=True)
    template = tokenizer.apply_chat_template if as_chat else None
    rows = [{"prompt": prompt, "chosen": answer, "rejected": answer} for prompt, answer in sides]
    columns = zip(
        *(data.preprocess_data(row, None, "prompt", apply_chat_template=template) for row in rows), strict=True
    )
    dataset = object.__new__(data.RewardDataset)
    dataset.prompts, dataset.chosens, dataset.rejects, dataset.extras = columns
    dataset.tokenizer, dataset.max_length, dataset.is_dpo = tokenizer, 96, False
    ids, mask, *_ = dataset.collate_fn([dataset[index] for index in range(len(rows))])

    model = models._get_reward_model(LlamaPreTrainedModel, LlamaModel, prefix)(AutoConfig.from_pretrained(folder))
    model.load_state_dict(load_file(folder / "model.safetensors"))
    with torch.no_grad():
        expected = model.eval()(ids, mask)
    assert load_scorer(folder, as_chat=as_chat).score(PROMPTS, RESPONSES) == exactly(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "default", "alpaca", "vicuna", "solar"])
def test_llama_factorys_own_templates_give_our_tokens(published, backbone, tmp_path, name):
    templates = published("LLAMAFACTORY_PATH", "llamafactory.data.template", ["torchaudio"])
    folder = built.llama_factory(backbone("llama"), tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if name is None:
        tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template.partition("<|end|>\n")[2]
    else:
        tokenizer.chat_template = None
    settings = SimpleNamespace(template=name, train_on_prompt=False, tool_format=None, default_system=None)
    template = templates.get_template_and_fix_tokenizer(tokenizer, settings)
    tokenizer.save_pretrained(folder)
    built.edit_json(folder / "config.json", max_position_embeddings=512)
    chats, end = [*CHATS, CHATS[0] + CHATS[1]], [tokenizer.eos_token_id] * template.efficient_eos
    expected = [[*prompt, *answer, *end] for prompt, answer in (template.encode_oneturn(tokenizer, c) for c in chats)]
    scorer, sides = load_scorer(folder), ([chat[:-1] for chat in chats], [chat[-1:] for chat in chats])
    assert [ids.tolist() for ids in scorer.encode(map(Example, *sides))] == expected
    assert scorer.score(*sides) == exactly(built.llama_factory_scores(folder, expected))
