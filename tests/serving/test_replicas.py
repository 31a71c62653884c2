import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import card_hf
from card_hf import InputError, ServeOptions
from card_hf.serving.models import replica_needs
from tests import tiny
from tests.processes import run_python
from tests.serving.calls import CARD_MODEL

# The cluster is this program's, and the server's side runs in a fork that has not met Ray.
ON_A_SHARED_CLUSTER = """
import json, multiprocessing, os, signal, socket, sys, urllib.request
from card_hf import InputError, ServeOptions
from card_hf.serving.models import connected_to_ray, replicated

def own_process(prompts, responses):
    if responses[0] == str(os.getpid()):
        os._exit(1)
    return [os.getpid()]

def guest(pipe):
    address, found = pipe.recv(), {}
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    hopeless = ServeOptions(replicas=2, ray_address=address, gpus_per_replica=1, ray_timeout=1)
    try:
        with replicated(own_process, hopeless, {}):
            pass
    except InputError as error:
        found["without a GPU"] = str(error)
    with replicated(own_process, ServeOptions(replicas=2, ray_address=address, use_cpu=True), {}) as (scorer, _):
        found["processes"] = [scorer.score(None, ["a"])[0] for _ in range(2)]
        found["restarted"] = scorer.score(None, [f"{found['processes'][0]:.0f}"])[0]
        pipe.send(found)
        pipe.recv()

ours, theirs = multiprocessing.Pipe()
child = multiprocessing.get_context("fork").Process(target=guest, args=[theirs], daemon=True)
child.start()
theirs.close()
def state():
    variables = [os.environ.get(name) for name in ("http_proxy", "RAY_USAGE_STATS_ENABLED")]
    return signal.getsignal(signal.SIGTERM), sys.excepthook, variables

before = state()
with connected_to_ray(None):
    import ray
    from ray import serve

    ours.send(ray.get_runtime_context().gcs_address)
    found = ours.recv()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(serve.deployment(lambda _: "hello", name="other", ray_actor_options={"num_cpus": 0}).bind())
    ours.send("stop")
    child.join()
    with replicated(own_process, ServeOptions(replicas=1), {}) as (scorer, _):
        found["on the caller's connection"] = scorer.score(None, ["a"])[0] != os.getpid()
    found["other"] = urllib.request.urlopen(f"http://127.0.0.1:{port}").read().decode()
    found["address"] = ray.nodes()[0]["NodeManagerAddress"]
found["left as it was"] = state() == before
print("found", json.dumps(found))
"""


@pytest.fixture(autouse=True)
def fair_share(monkeypatch):
    """Ray lowers its workers' priority, and on a busy machine they would time out before they start."""
    monkeypatch.setenv("RAY_worker_niceness", "0")


@pytest.mark.parametrize(
    ("settings", "cluster", "expected"),
    [
        ({}, {"CPU": 8}, {"GPU": 0, "CPU": 4}),
        ({}, {"CPU": 8, "GPU": 2}, {"GPU": 1, "CPU": 1}),
        ({}, {"CPU": 8, "GPU": 1}, "2 replicas need 2 GPUs, but there are 1"),
        ({"ray_address": "auto"}, {"CPU": 8, "GPU": 1}, {"GPU": 1, "CPU": 1}),
        ({"ray_address": "auto"}, {"CPU": 8}, "has no GPU. Pass use_cpu"),
        ({"ray_address": "auto", "use_cpu": True}, {"CPU": 8, "GPU": 2}, {"GPU": 0, "CPU": 1}),
        ({"ray_address": "auto", "gpus_per_replica": 0}, {"CPU": 8}, {"GPU": 0, "CPU": 1}),
        ({"gpus_per_replica": 1.5}, {}, "a share of one GPU or a whole number"),
    ],
)
def test_a_replica_takes_no_cpu_of_a_shared_cluster_in_place_of_a_gpu(settings, cluster, expected):
    if isinstance(expected, dict):
        assert replica_needs(ServeOptions(replicas=2, **settings), cluster) == expected
    else:
        with pytest.raises(InputError, match=expected):
            replica_needs(ServeOptions(replicas=2, **settings), cluster)


@pytest.mark.slow
def test_on_a_shared_cluster_it_times_out_restarts_a_replica_and_leaves_http_to_others():
    found = json.loads(run_python("-c", ON_A_SHARED_CLUSTER).stdout.rpartition("found ")[2].partition("\n")[0])
    assert "no room within 1 seconds for 2 replicas, each with 1 GPU" in found["without a GPU"]
    assert len({*found["processes"], found["restarted"]}) == 3
    assert found["other"] == "hello"
    assert [found["address"], found["on the caller's connection"], found["left as it was"]] == ["127.0.0.1", True, True]


@pytest.mark.slow
def test_two_replicas_on_a_local_ray_give_the_same_rewards(server_process):
    texts = tiny.TEXTS[:24]
    process, url = server_process("-m", "card_hf", "serve", "--model", CARD_MODEL, "--port", 0, "--replicas", 2)
    with ThreadPoolExecutor(8) as pool:
        rewards = [reward for (reward,) in pool.map(lambda text: card_hf.load_scorer(url).score(None, [text]), texts)]
    assert rewards == pytest.approx(card_hf.load_scorer(CARD_MODEL).score(None, texts), abs=1e-4)
    process.send_signal(signal.SIGTERM)
    assert process.wait(90) == 0
    assert "Replicas: 2, each with 0 GPU" in process.stderr.read()
