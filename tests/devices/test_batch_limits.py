"""`max_batch_tokens`, and devices that run out of memory."""

import json
from contextlib import contextmanager

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import AutoModel, AutoModelForSequenceClassification

import card_hf
from card_hf.commands.main import main
from card_hf.training import parts
from tests import tiny

TEXTS = tiny.TEXTS[:12]
FULL = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
JOBS = {
    "debias": lambda source, **settings: card_hf.debias(source, tiny.pairs(24), "sycophancy", **settings),
    "train": lambda source, **settings: card_hf.train(
        tiny.pairs(24), "sycophancy", backbone=source, vae_max_steps=2, vae_per_device_train_batch_size=16, **settings
    ),
    "stock": lambda source, bias_free_size, spurious_size, **settings: card_hf.train(
        tiny.pairs(24), "length", backbone=source, keep_architecture=True, **settings
    ),
}


@contextmanager
def device_for(tokens=10**9, *, only_learning=False):
    """Yields the size of every batch that fitted."""
    sizes = []

    def read(module, args):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings > 200:
            if args[0].numel() > tokens and (torch.is_grad_enabled() or not only_learning):
                raise FULL
            sizes.append(args[0].numel())

    with register_module_forward_pre_hook(read):
        yield sizes


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_limit_bounds_every_batch_of_the_command(classifier, jsonl, capsys, kind):
    source, rows = classifier(kind), jsonl([{"response": text} for text in TEXTS])
    expected = card_hf.load_scorer(source).score(None, TEXTS)
    with device_for() as sizes:
        assert main(["score", "--model", source, "--input", rows, "--max_batch_tokens", "250"]) == 0
    assert 125 < max(sizes) <= 250
    found = [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_limit_bounds_the_windows_of_one_long_text(saved_model):
    scorer = card_hf.load_scorer(saved_model("bert"), max_batch_tokens=100)
    with device_for() as sizes:
        scorer.score(None, [" ".join(TEXTS)])
    assert max(sizes) == 2 * tiny.WINDOW


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_batch_that_does_not_fit_is_split_and_later_ones_stay_small(classifier, kind):
    scorer = card_hf.load_scorer(classifier(kind))
    expected = scorer.score(None, TEXTS)
    with device_for(130):
        assert scorer.score(None, TEXTS) == pytest.approx(expected, abs=1e-4)
    with device_for() as sizes:
        scorer.score(None, TEXTS)
    assert max(sizes) <= 130


def test_a_text_that_does_not_fit_alone_is_named(classifier):
    scorer = card_hf.load_scorer(classifier("llama"))
    with device_for(19), pytest.raises(card_hf.InputError, match=r"memory on one text of \d+ tokens.*--dtype"):
        scorer.score(None, TEXTS)


@pytest.mark.parametrize(
    "error", [FULL, MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate")]
)
def test_running_out_while_loading_names_the_flags(classifier, saved_model, monkeypatch, error):
    sources = classifier("llama"), saved_model("bert")

    def move(*_, **__):
        raise error

    monkeypatch.setattr(torch.nn.Module, "to", move)
    for source in sources:
        with pytest.raises(card_hf.InputError, match=r"ran out of memory.*--dtype.*--device_map"):
            card_hf.load_scorer(source)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_step_in_parts_gives_the_model_of_a_whole_step(classifier, settings, tmp_path, job):
    def scores(**more):
        given = settings | {"tune": "lora", "strength": 1, "max_steps": 2} | more
        return JOBS[job](classifier("llama", pad_token_id=0), **given).scorer.score(None, TEXTS)

    whole = scores()
    with device_for() as sizes:
        assert scores(max_batch_tokens=200, cache_dir=str(tmp_path)) == pytest.approx(whole, abs=1e-3)
    assert max(sizes) <= 200
    with device_for(150, only_learning=True):
        assert scores() == pytest.approx(whole, abs=1e-3)


def test_training_that_cannot_fit_says_what_to_do(classifier, settings):
    with device_for(5, only_learning=True), pytest.raises(card_hf.InputError, match=r"while training.*fsdp\.yaml"):
        JOBS["debias"](classifier("llama", pad_token_id=0), **settings, tune="lora")


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_parts_keep_few_activations_and_give_the_same_gradient(classifier, kind):
    model = AutoModelForSequenceClassification.from_pretrained(classifier(kind, pad_token_id=0))
    ids = torch.cat([torch.arange(5, 25).expand(16, -1), torch.randint(5, 90, (16, 20))], dim=1)
    mask = torch.arange(40) < torch.randint(22, 41, (16, 1))

    def step():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: kept.append(each.numel()) or each, lambda each: each
        ):
            loss = model(input_ids=ids * mask, attention_mask=mask).logits.var()
        return sum(kept), torch.cat([each.flatten() for each in torch.autograd.grad(loss, model.parameters())])

    plain = step()
    with parts.Parts(model.base_model, 100, in_step=False).step(model.base_model):
        bounded = step()
    torch.testing.assert_close(bounded[1], plain[1], atol=1e-5, rtol=1e-3)
    assert bounded[0] < plain[0] / 10


def test_the_defaults_leave_room_beside_eight_billion_weights(backbone):
    config = AutoModel.from_pretrained(backbone("llama")).config
    config.update({"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32})
    with torch.device("meta"):
        large = AutoModel.from_config(config, dtype=torch.bfloat16)
    assert parts.recomputes_layers(large, None)
    assert not parts.recomputes_layers(large, False)
    assert 8192 < parts.default_budget(large, torch.device("cuda"), recomputes=True) < 32768
    assert parts.default_budget(large, torch.device("cuda"), recomputes=False) < 2048
