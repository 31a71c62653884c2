"""The public names. Importing them registers the models with transformers' Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from card_hf.auditing.monitor import HackingMonitor
from card_hf.biases.surrogate import Edit, EditKind, Surrogate
from card_hf.commands.audit.settings import AuditOptions
from card_hf.commands.audit.steps import audit
from card_hf.commands.debias.settings import DebiasOptions
from card_hf.commands.debias.steps import DebiasResult, debias
from card_hf.commands.demo.steps import demo
from card_hf.commands.serve.settings import ServeOptions
from card_hf.commands.serve.steps import serve
from card_hf.commands.train.settings import TrainOptions
from card_hf.commands.train.steps import TrainResult, train
from card_hf.data.examples import Example
from card_hf.errors import InputError
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardRewardModel
from card_hf.reporting.report import AuditReport
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.loading import load_scorer
from card_hf.scoring.ppo import PPORewardAdapter
from card_hf.scoring.scorer import Scorer
from card_hf.training.arguments import CardVAETrainingArguments
from card_hf.training.reward_trainer import CardRewardTrainer
from card_hf.training.vae_trainer import CardVAETrainer
from card_hf.vae.configuration import CardVAEConfig
from card_hf.vae.modeling import CardVAE

__all__ = [
    "AuditOptions",
    "AuditReport",
    "CardConfig",
    "CardRewardModel",
    "CardRewardTrainer",
    "CardScorer",
    "CardVAE",
    "CardVAEConfig",
    "CardVAETrainer",
    "CardVAETrainingArguments",
    "DebiasOptions",
    "DebiasResult",
    "Edit",
    "EditKind",
    "Example",
    "HackingMonitor",
    "InputError",
    "PPORewardAdapter",
    "Scorer",
    "ServeOptions",
    "Surrogate",
    "TrainOptions",
    "TrainResult",
    "audit",
    "debias",
    "demo",
    "load_scorer",
    "serve",
    "train",
]

AutoConfig.register(CardConfig.model_type, CardConfig)
AutoModel.register(CardConfig, CardRewardModel)
AutoModelForSequenceClassification.register(CardConfig, CardRewardModel)
AutoConfig.register(CardVAEConfig.model_type, CardVAEConfig)
AutoModel.register(CardVAEConfig, CardVAE)
