import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.integrations.loopback_hub import Handler, LoopbackHub
from tests.processes import ROOT

PROGRAM = """
import sys, card_hf
from tests import tiny
settings = {"keep_architecture": True, "strength": 1, "use_cpu": True, "cache_dir": sys.argv[1]}
card_hf.debias("org/source", tiny.responses(12), "length", **settings).scorer.push_to_hub("org/old")
"""


class Deleting(Handler):
    def commit(self, repo):
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "deletedFile":
                del self.server.repos[repo][line["value"]["path"]]
        super().commit(repo)


@pytest.mark.slow
def test_a_hub_models_files_come_along_and_replace_those_of_an_earlier_push(classifier, tmp_path):
    hub = LoopbackHub()
    hub.RequestHandlerClass = Deleting
    source = {entry.name: Path(entry).read_bytes() for entry in os.scandir(classifier("bert"))}
    hub.repos["org/source"] = source | {"preprocessor_config.json": b"{}", "training_args.bin": b"state"}
    hub.repos["org/old"] = dict.fromkeys(["model-00001-of-00002.safetensors", "value_head.bin", "notes.txt"], b"old")
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "dummy", "HF_HUB_DISABLE_XET": "1"}
    variables["HF_HUB_CACHE"] = str(tmp_path / "hub")
    try:
        subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], env=os.environ | variables, cwd=ROOT, check=True)
    finally:
        hub.shutdown()
    added = {"preprocessor_config.json", "notes.txt", "README.md", "reward_format.json", "debias_record.json"}
    assert hub.repos["org/old"].keys() == source.keys() | added
