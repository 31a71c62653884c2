"""Copies of a model on a Ray cluster, behind the one server.

They are plain actors. Ray Serve has one HTTP setting for the whole cluster, which its first application fixes for all.
"""

import logging
import os
import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from card_hf.commands.serve.settings import ServeOptions
from card_hf.data.examples import Example
from card_hf.data.messages import Text
from card_hf.errors import InputError
from card_hf.scoring.function_files import from_anywhere
from card_hf.scoring.loading import ModelSource, load_scorer
from card_hf.scoring.scorer import BaseScorer, Reward, ScorerError, examples_of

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
            self.failure = ScorerError(str(error))

    def describe(self) -> tuple[Any, ...] | Exception:
        if self.failure:
            return self.failure
        scorer = self.scorer
        return scorer.describe(), scorer.revision, scorer.reads_whole_texts, scorer.required_columns

    def score(self, examples: Sequence[Example]) -> Sequence[Reward] | BaseException:
        try:
            return self.failure or self.scorer.score_examples(examples)
        except BaseException as error:
            return error


class ReplicatedScorer(BaseScorer):
    """Each call takes a replica that is idle, so as many threads as there are replicas keep all of them busy."""

    def __init__(self, replicas: Sequence[Any], needs: dict[str, float]) -> None:
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for replica in replicas:
            facts = _result(replica.describe.remote())
            self._description, self.revision, self.reads_whole_texts, self.required_columns = facts
            self._idle.put(replica)
        self._placement = f"Replicas: {len(replicas)}, each with {_in_words(needs)}."

    def describe(self) -> str:
        return str(self._description)

    def notes(self) -> list[str]:
        return [self._placement]

    def _score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        return self.score_examples(examples_of(prompts, responses, {}))

    def score_examples(self, examples: Sequence[Example]) -> list[Any]:
        replica = self._idle.get()
        try:
            return list(_result(replica.score.remote(examples)))
        finally:
            self._idle.put(replica)


def _result(pending: Any) -> Any:
    import ray

    if isinstance(result := ray.get(pending), BaseException):
        raise result
    return result


def _in_words(resources: dict[str, float]) -> str:
    return f"{resources.get('GPU', 0):g} GPU and {resources.get('CPU', 0):g} CPU"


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


def replica_needs(options: ServeOptions, cluster: dict[str, float]) -> dict[str, float]:
    """One replica's share of the cluster's resources. Refuses at once what no waiting can bring."""
    count, is_local, gpus = options.replicas or 1, options.ray_address is None, options.gpus_per_replica
    if gpus is None:
        gpus = float("GPU" in cluster and not options.use_cpu)
        if not (gpus or options.use_cpu or is_local):
            raise InputError(
                "The Ray cluster has no GPU. Pass use_cpu to score on its CPUs, or gpus_per_replica if it can add GPUs."
            )
    needs = {"GPU": gpus, "CPU": max(cluster["CPU"] // count, 1) if is_local and not gpus else 1}
    for kind, each in needs.items() if is_local else ():
        if count * each > cluster.get(kind, 0):
            raise InputError(f"{count} replicas need {count * each:g} {kind}s, but there are {cluster.get(kind, 0):g}.")
    return needs


@contextmanager
def replicated(model: ModelSource, options: ServeOptions, loading: dict[str, Any]) -> Iterator[ReplicatedScorer]:
    """`loading` are keywords for `load_scorer`. The replicas end with this process, however that ends."""
    environment = _start_ray(options.ray_address)
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    try:
        count, needs = options.replicas or 1, replica_needs(options, ray.cluster_resources())
        places = ray.util.placement_group([needs] * count)
        if not places.wait(options.ray_timeout):
            raise InputError(
                f"The Ray cluster had no room within {options.ray_timeout} seconds for {count} replicas, each with "
                f"{_in_words(needs)}. Free: {_in_words(ray.available_resources())}. See ray_timeout."
            )
        actor = ray.remote(_Replica).options(
            num_gpus=needs["GPU"],
            num_cpus=needs["CPU"],
            max_restarts=-1,
            max_task_retries=1,
            scheduling_strategy=PlacementGroupSchedulingStrategy(places),
        )
        # A replica may start in another folder, and may see GPUs that it was not given.
        source = from_anywhere(model) if isinstance(model, str | os.PathLike) else model
        loading = loading if needs["GPU"] else loading | {"device": "cpu"}
        yield ReplicatedScorer([actor.remote(source, loading, environment) for _ in range(count)], needs)
    finally:
        ray.shutdown()
