"""Models that bring their own code, much of which was written for transformers 4."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from accelerate import init_empty_weights
from transformers import PreTrainedModel
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from card_hf.errors import InputError

WAY_ROUND = "Run it with its own library, and pass a function or a URL that scores with it as the model."
# What code raises at an interface that has changed. A damaged file of weights raises none of these.
CODE_ERRORS = (ImportError, AttributeError, TypeError, KeyError, NameError)


def has_own_code(model: PreTrainedModel) -> bool:
    return type(model).__module__.startswith(TRANSFORMERS_DYNAMIC_MODULE_NAME)


@contextmanager
def blaming_own_code(runs_own_code: bool) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
        is_inside = any(TRANSFORMERS_DYNAMIC_MODULE_NAME in name for name in files)
        if not runs_own_code or not (is_inside or isinstance(error, CODE_ERRORS)):
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"its own code fails under transformers {transformers.__version__} ({type(error).__name__}: {cause}). "
            f"It may need another version. {WAY_ROUND}"
        ) from error


@torch.no_grad()
def restore_buffers(model: PreTrainedModel) -> None:
    """transformers 5 leaves a buffer uninitialised if it is not saved and only a constructor computes it."""
    with init_empty_weights(include_buffers=False):
        built = dict(type(model)(model.config).named_buffers())
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in built and name not in saved:
            buffer.copy_(built[name])
