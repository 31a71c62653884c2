"""A Hub data set is read as it was written, too. The Hub here is a server on 127.0.0.1."""

import json
import re

import pytest

from tests.integrations.loopback_hub import Handler, running_hub

READ = """
import json, sys
import datasets
from card_hf.data.files import load_rows
from card_hf.errors import InputError

# Both would call other hosts than the Hub itself.
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
found = {name: list(load_rows(name)) for name in sys.argv[1:]}
datasets.load_dataset("org/tsv")
datasets.config.HF_HUB_OFFLINE = True
found["offline"] = list(load_rows("org/plain"))
try:
    load_rows("org/tsv")
except InputError as error:
    found["refusal"] = str(error)
print(json.dumps(found))
"""
SETS = {
    "org/csv": ({"train.csv": b"prompt,response\nNA,007\n", "test.csv": b"prompt,response\nQ?,1\n"}, ("NA", "007")),
    "org/tsv": ({"train.tsv": b'prompt\tresponse\n"Why"\t1.50\n'}, ('"Why"', "1.50")),
    "org/dates": ({"train.jsonl": b'{"prompt": "When?", "response": "2020-01-01"}\n'}, ("When?", "2020-01-01")),
    "org/plain": ({"train.jsonl": b'{"prompt": "Who?", "response": "007"}\n'}, ("Who?", "007")),
}


class WithDataSets(Handler):
    """Serves data sets from the same repositories as models."""

    def answer(self):
        self.path = self.path.replace("/api/datasets/", "/api/models/").removeprefix("/datasets")
        if asked := re.match(r"/api/models/(.+)/paths-info/", self.path):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            files = self.server.repos[asked[1]].items()
            return self.send([{"type": "file", "path": p, "size": len(d), "oid": "0"} for p, d in files if p in body])
        return super().answer()

    do_GET = do_HEAD = do_POST = answer


@pytest.mark.slow
def test_no_type_is_guessed_and_a_cached_guess_is_refused(tmp_path):
    with running_hub() as hub:
        hub.RequestHandlerClass = WithDataSets
        hub.repos |= {name: files for name, (files, _) in SETS.items()}
        found = json.loads(hub.run("-c", READ, *SETS, cwd=tmp_path, home=tmp_path).stdout)
    for name, (_, (prompt, response)) in SETS.items():
        assert found[name] == [{"prompt": prompt, "response": response}]
    assert found["offline"] == found["org/plain"]
    assert "hf download" in found["refusal"]
