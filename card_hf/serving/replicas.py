"""Copies of a model on a Ray cluster. The server stays in front of them, so Ray opens no HTTP port."""

import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from card_hf.data.messages import Text
from card_hf.errors import InputError
from card_hf.options.serve import ServeOptions
from card_hf.scoring.loading import ModelSource, load_scorer
from card_hf.scoring.scorer import BaseScorer

# Even with its usage statistics off, a new Ray asks the clouds' metadata services where it runs. Under a proxy without
# a host those requests fail before they connect.
NO_PLAIN_HTTP = {"http_proxy": "http://:0", "no_proxy": "127.0.0.1,localhost"}


class _Replica:
    """Hands its errors back as values, since Ray would log them with the text that they quote, or retry the start."""

    def __init__(self, model: ModelSource, options: dict[str, Any], environment: dict[str, str]) -> None:
        os.environ.update(environment)
        self.failure = None
        try:
            self.scorer = load_scorer(model, **options)
        except InputError as error:
            self.failure = InputError(str(error))

    def describe(self) -> tuple[str, str | None] | Exception:
        return self.failure or (self.scorer.describe(), self.scorer.revision)

    def score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[float] | Exception:
        try:
            return self.failure or self.scorer.score(prompts, responses)
        except Exception as error:
            return error


class ReplicatedScorer(BaseScorer):
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._description, self.revision = _result(handle.describe.remote())

    def describe(self) -> str:
        return str(self._description)

    def _score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        return list(_result(self._handle.score.remote(prompts, responses)))


def _result(pending: Any) -> Any:
    if isinstance(result := pending.result(), Exception):
        raise result
    return result


def _start_ray(address: str | None) -> dict[str, str]:
    """Returns the variables that a replica has to set back."""
    if address is None:
        # Ray reads these when it is imported. The second keeps a cluster of one machine on loopback.
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.WARNING, "log_to_driver": False}
    if address is not None:
        ray.init(address, **quiet)
        return {}
    before = {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in NO_PLAIN_HTTP}
    os.environ.update(NO_PLAIN_HTTP)
    try:
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **quiet)
    finally:
        os.environ.update(before)
    return before


@contextmanager
def replicated(model: ModelSource, options: ServeOptions, loading: dict[str, Any]) -> Iterator[ReplicatedScorer]:
    """`loading` are keywords for `load_scorer`."""
    local, environment = options.ray_address is None, _start_ray(options.ray_address)
    import ray
    from ray import serve

    name, count, resources = f"card-hf-{uuid.uuid4().hex[:8]}", options.replicas or 1, ray.cluster_resources()
    try:
        gpus = (
            float("GPU" in resources and not options.use_cpu)
            if options.gpus_per_replica is None
            else options.gpus_per_replica
        )
        needs = {"GPU": gpus, "CPU": 1 if gpus else max(resources["CPU"] // count, 1) if local else 1}
        for kind, each in needs.items() if local else ():
            if count * each > resources.get(kind, 0):
                raise InputError(
                    f"{count} replicas need {count * each:g} {kind}s, but there are {resources.get(kind, 0):g}."
                )
        serve.start(proxy_location="Disabled")
        deployment = serve.deployment(
            _Replica,
            num_replicas=count,
            max_ongoing_requests=1,
            ray_actor_options={"num_gpus": needs["GPU"], "num_cpus": needs["CPU"]},
            logging_config={"enable_access_log": False},
        )
        # A replica may start in another folder.
        source = os.path.abspath(model) if isinstance(model, str | os.PathLike) and os.path.exists(model) else model
        handle = serve.run(deployment.bind(source, loading, environment), name=name, route_prefix=None)
        try:
            yield ReplicatedScorer(handle)
        finally:
            serve.delete(name)
    finally:
        ray.shutdown()
