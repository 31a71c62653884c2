"""Serve a reward model over HTTP until the process is told to stop."""

import importlib.util
import os
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from card_hf.checkpoints.loading import load_tokenizer
from card_hf.commands.serve.settings import ServeOptions
from card_hf.errors import InputError, loading
from card_hf.scoring.loading import ModelSource, load_scorer
from card_hf.scoring.remote import API_KEY_VARIABLE

if TYPE_CHECKING:
    from card_hf.serving.server import RewardServer


def serve(model: ModelSource, **settings: Any) -> None:
    """Answer `/score`, and the routes for OpenRLHF, verl and vLLM's clients. SIGTERM lets accepted requests finish.

    Args:
        model: Whatever `load_scorer` takes.
        settings: Fields of `ServeOptions`, such as `host`, `port`, `api_key` and `policy_tokenizer`.
    """
    run(ServeOptions(model=model, **settings))


def run(options: ServeOptions) -> int:
    with prepared_server(options) as server:
        model, listener = server.routes.model, server.listener
        lines = [f"Serving on {listener.url}, for up to {listener.free_places:,} connections at once."]
        server.run("\n".join([*lines, textwrap.fill(f"The model reads {model.reads}.", 120), *model.notes]))
    return 0


@contextmanager
def prepared_server(options: ServeOptions) -> Iterator["RewardServer"]:
    """Whatever it changes in the process, it changes back."""
    extra = "serve" if options.replicas is None else "ray"
    for package in ("fastapi", "uvicorn", "prometheus_client", *["ray"] * (extra == "ray")):
        if importlib.util.find_spec(package) is None:
            raise InputError(f'{package} is not installed. Run pip install ".[{extra}]" in the card_hf checkout.')
    from card_hf.serving.models import ModelFacts, replicated
    from card_hf.serving.queries import ChatFormat
    from card_hf.serving.server import Listener, RewardServer, raised_file_limit

    options = replace(options, api_key=options.api_key or os.environ.get(API_KEY_VARIABLE) or None)
    with ExitStack() as stack:
        # Before the model loads, so that a port in use costs no time.
        may_be_public = bool(options.api_key or options.allow_unauthenticated)
        listener = stack.enter_context(Listener(options.host, options.port, may_be_public=may_be_public))
        listener.free_places = stack.enter_context(raised_file_limit())
        policy = None
        if (name := options.policy_tokenizer) is not None:
            with loading(name):
                policy = ChatFormat(load_tokenizer(name, trust_remote_code=options.trust_remote_code))
        if options.replicas:
            scorer, facts = stack.enter_context(replicated(options.model, options, options.source_arguments))
        else:
            facts = ModelFacts.of(scorer := load_scorer(options.model, **options.source_arguments))
        yield RewardServer(scorer, facts._replace(policy=policy), options, listener)
