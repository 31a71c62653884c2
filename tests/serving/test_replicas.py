from tests.processes import run_python

TWO_REPLICAS = """
import os, time, card_hf
from concurrent.futures import ThreadPoolExecutor
from card_hf.serving.replicas import replicated

def own_process(prompts, responses):
    time.sleep(0.3)
    return [float(os.getpid())] * len(responses)

with replicated(own_process, card_hf.ServeOptions(replicas=2), {}) as scorer, ThreadPoolExecutor(2) as pool:
    import ray
    print(len({pid for (pid,) in pool.map(lambda _: scorer.score(None, ["a"]), range(8))} - {os.getpid()}))
    print(ray.nodes()[0]["NodeManagerAddress"], os.environ["RAY_USAGE_STATS_ENABLED"])
"""


def test_both_replicas_work_on_a_ray_that_stays_on_loopback():
    assert run_python("-c", TWO_REPLICAS).stdout.split()[-3:] == ["2", "127.0.0.1", "0"]
