"""The model behind the server: what the routes must know of it, and its copies on a Ray cluster.

The copies are plain actors. Ray Serve has one HTTP setting for the whole cluster, which its first application fixes.
"""

import logging
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from card_hf.data.examples import Example
from card_hf.data.messages import Text
from card_hf.errors import InputError
from card_hf.scoring.function_scorer import from_anywhere
from card_hf.scoring.loading import ModelSource, load_scorer
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.scorer import BaseScorer, Reward, ScorerError, examples_of
from card_hf.serving.options import ServerOptions
from card_hf.serving.queries import ChatFormat

# For a Ray of our own, which reads them when it is imported. The second keeps it on loopback.
LOCAL_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# A new Ray asks the clouds' metadata services where it runs, and has no setting against that. Under a proxy without a
# host those requests fail before they connect.
NO_PLAIN_HTTP = {"http_proxy": "http://:0", "no_proxy": "127.0.0.1,localhost"}


class ModelFacts(NamedTuple):
    reads: str
    revision: str | None
    reads_whole_texts: bool
    columns: tuple[str, ...] | None  # those that it needs, or None if it reads no columns
    notes: list[str]
    template: ChatFormat | None
    policy: ChatFormat | None = None

    @classmethod
    def of(cls, scorer: BaseScorer) -> "ModelFacts":
        reads, template = scorer.describe(), None
        if isinstance(model := scorer.bare, ModelScorer):
            template = ChatFormat(model.tokenizer, reads_chat=model.format.as_chat)
        return cls(reads, scorer.revision, scorer.reads_whole_texts, scorer.required_columns, scorer.notes(), template)


class _Replica:
    """Hands its errors back as values, since Ray would log them with the text that they quote, or retry the start."""

    def __init__(self, model: ModelSource, loading: dict[str, Any], environment: dict[str, str]) -> None:
        os.environ.update(environment)
        self.failure = None
        try:
            self.scorer = load_scorer(model, **loading)
        except InputError as error:
            self.failure = ScorerError(str(error))

    def facts(self) -> ModelFacts | Exception:
        return self.failure or ModelFacts.of(self.scorer)

    def score(self, examples: Sequence[Example]) -> Sequence[Reward] | BaseException:
        try:
            return self.failure or self.scorer.score_examples(examples)
        except BaseException as error:
            return error


@contextmanager
def replicated(
    model: ModelSource, options: ServerOptions, loading: dict[str, Any]
) -> Iterator[tuple[BaseScorer, ModelFacts]]:
    """`loading` are keywords for `load_scorer`. Each call of the scorer takes a replica that is idle."""
    with ExitStack() as stack:
        environment = stack.enter_context(connected_to_ray(options.ray_address))
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        def result(pending: Any) -> Any:
            if isinstance(value := ray.get(pending), BaseException):
                raise value
            return value

        def reward(prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> Any:
            replica = idle.get()
            try:
                return result(replica.score.remote(examples_of(prompts, completions, columns)))
            finally:
                idle.put(replica)

        count, needs = options.replicas or 1, replica_needs(options, ray.cluster_resources())
        places = ray.util.placement_group([needs] * count)
        stack.callback(ray.util.remove_placement_group, places)  # which ends the replicas too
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
        idle = queue.SimpleQueue[Any]()
        for replica in [actor.remote(source, loading, environment) for _ in range(count)]:
            facts = result(replica.facts.remote())
            idle.put(replica)
        # A function that takes no columns gets a conversation's tools inside it, as a model needs them.
        function = reward if facts.columns is not None else lambda prompts, responses: reward(prompts, responses)
        yield load_scorer(function), facts._replace(notes=[f"Replicas: {count}, each with {_in_words(needs)}."])


def replica_needs(options: ServerOptions, cluster: dict[str, float]) -> dict[str, float]:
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
def connected_to_ray(address: str | None) -> Iterator[dict[str, str]]:
    """Gives the variables that a replica must set back. A connection that the caller has made is used, and stays."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield {}
        return
    with ExitStack() as stack:
        # Ray replaces both for good.
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        before = dict(os.environ)
        os.environ.update({} if address else LOCAL_RAY | before | NO_PLAIN_HTTP)
        try:
            import ray

            stack.callback(ray.shutdown)
            ray.init(address or "local", include_dashboard=False, logging_level=logging.WARNING, log_to_driver=False)
        finally:
            for name in (*LOCAL_RAY, *NO_PLAIN_HTTP):
                os.environ.pop(name, None)
            os.environ.update(before)
        yield {} if address else {name: before.get(name, before.get(name.upper(), "")) for name in NO_PLAIN_HTTP}


def _in_words(resources: dict[str, float]) -> str:
    return f"{resources.get('GPU', 0):g} GPU and {resources.get('CPU', 0):g} CPU"
