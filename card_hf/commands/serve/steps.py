"""Serve a reward model over HTTP until the process is told to stop."""

import importlib.util
import ipaddress
import signal
import socket
import sys
import textwrap
import threading
from contextlib import ExitStack
from typing import Any

from card_hf.commands.serve.settings import API_KEY_VARIABLE, ServeOptions
from card_hf.errors import InputError
from card_hf.scoring.loading import ModelSource, load_scorer
from card_hf.serving.queries import PolicyFormat
from card_hf.serving.replicas import replicated


def serve(model: ModelSource, **settings: Any) -> None:
    """Answer `/score`, OpenRLHF's `/get_reward` and vLLM's `/classify`. SIGTERM lets accepted requests finish.

    Args:
        model: Whatever `load_scorer` takes.
        settings: Fields of `ServeOptions`, such as `host`, `port`, `api_key` and `policy_tokenizer`.
    """
    options = ServeOptions(**settings)
    extra = "serve" if options.replicas is None else "ray"
    for package in ("fastapi", "uvicorn", "prometheus_client", *["ray"] * (extra == "ray")):
        if importlib.util.find_spec(package) is None:
            raise InputError(f'{package} is not installed. Run pip install ".[{extra}]" in the card_hf checkout.')
    from card_hf.serving.routes import create_app
    from card_hf.serving.server import RewardServer, raise_file_limit

    most_connections = raise_file_limit()
    with ExitStack() as stack:
        listener = stack.enter_context(_bound_socket(options))
        policy = None
        if options.policy_tokenizer is not None:
            policy = PolicyFormat.from_pretrained(options.policy_tokenizer, trust_remote_code=options.trust_remote_code)
        loading = {"dtype": options.dtype, "device": "cpu" if options.use_cpu else None, **options.source_arguments}
        scorer = (
            stack.enter_context(replicated(model, options, loading))
            if options.replicas
            else load_scorer(model, **loading)
        )
        server = RewardServer(create_app(scorer, options, policy), listener, most_connections)
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has finished, which would skip the clean-up and the exit code 0.
            before = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        lines = [f"Serving on {address}, for up to {most_connections:,} connections at once."]
        lines += [textwrap.fill(f"The model reads {scorer.describe()}.", 120), *scorer.notes()]
        print("\n".join(lines), file=sys.stderr, flush=True)
        server.run()


def _bound_socket(options: ServeOptions) -> socket.socket:
    """Bound before the model loads, so that a port in use costs no time."""
    try:
        found = socket.getaddrinfo(options.host or None, options.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (ipaddress.ip_address(address[0]).is_loopback or options.api_key or options.allow_unauthenticated):
            raise InputError(
                f"Anyone who can reach {address[0]} could use the model. Pass api_key, set {API_KEY_VARIABLE}, or pass "
                "allow_unauthenticated."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {options.host}:{options.port}: {error}") from error
    return listener
