"""Change how a backbone reads a batch, without the head that calls it noticing."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

Inputs = dict[str, Any]
Forward = Callable[..., Any]
Route = Callable[[Forward, Inputs], Any]

_LOCKS: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def lock_of(backbone: nn.Module) -> Any:
    """Two models may share a backbone, and another thread may be scoring with the other."""
    return _LOCKS.setdefault(backbone, threading.RLock())


@contextmanager
def rerouted(backbone: nn.Module, route: Route) -> Iterator[None]:
    """This thread's calls go to `route`, with the `forward` that they would have reached and their keywords."""
    with lock_of(backbone):
        forward, own, thread = backbone.forward, vars(backbone).get("forward"), threading.get_ident()

        @functools.wraps(forward)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread or len(args) > 1:
                return forward(*args, **kwargs)
            return route(forward, dict(zip(["input_ids"], args, strict=False)) | kwargs)

        backbone.forward = replacement
        try:
            yield
        finally:
            del backbone.forward
            vars(backbone).update({} if own is None else {"forward": own})


def texts_in(inputs: Inputs, *also: str) -> list[Tensor] | None:
    """Each row's ids on the CPU, if the call asks for nothing but the states of texts that are padded on the right.

    It may `also` have these arguments.
    """
    given = {name for name, value in inputs.items() if value is not None and value is not False}
    if given - {"output_hidden_states", "return_dict", *also} != {"input_ids", "attention_mask"}:
        return None
    mask = inputs["attention_mask"]
    if inputs.get("return_dict") is False or not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    is_text = mask.bool().cpu()
    if not is_text[:, 0].all() or (is_text[:, 1:] > is_text[:, :-1]).any():
        return None
    return [ids[:length] for ids, length in zip(inputs["input_ids"].cpu(), is_text.sum(1).tolist(), strict=True)]
