"""Just enough of the Hub's HTTP interface, on 127.0.0.1, for the real client to push and to load."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.processes import run_python

REPO = r"([\w.-]+/[\w.-]+)"


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.private = set()
        self.large_files = {}
        self.uploads = []  # every file of every commit, as (repo, path, content)

    def revision(self, repo):
        return hashlib.sha1(repr(sorted(self.repos[repo].items())).encode()).hexdigest()

    def run(self, *arguments, cwd, home):
        """Python with this as its Hub. The client reads its endpoint on import, so it takes a new interpreter."""
        env = {"HF_ENDPOINT": self.url, "HF_TOKEN": "loopback", "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
        return run_python(*arguments, env=env | {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}, cwd=cwd)


@contextmanager
def running_hub():
    with LoopbackHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        routes = {
            "/api/repos/create": self.create,
            "/api/validate-yaml": lambda: self.send({}),
            f"/api/models/{REPO}/preupload/main": self.preupload,
            rf"/{REPO}\.git/info/lfs/objects/batch": self.offer_upload,
            r"/large/(\w+)": self.store,
            f"/api/models/{REPO}/commit/main": self.commit,
            rf"/api/models/{REPO}/tree/\w+/?": self.tree,
            rf"/api/models/{REPO}(?:/revision/\w+)?": self.info,
            rf"/{REPO}/resolve/\w+/(.+)": self.download,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                return route(*match.groups())
        return self.send({}, 404, {"X-Error-Code": "EntryNotFound"})

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def send(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def create(self):
        request = json.loads(self.body)
        repo = f"{request.get('organization') or 'me'}/{request['name']}"
        # As on the Hub, a repository that exists stays as it is.
        if repo not in self.server.repos and (request.get("private") or request.get("visibility") == "private"):
            self.server.private.add(repo)
        self.server.repos.setdefault(repo, {})
        self.send({"url": f"{self.server.url}/{repo}"})

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".bin")) else "regular" for path in paths}
        self.send(
            {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
        )

    def offer_upload(self, repo):
        objects = [
            item | {"actions": {"upload": {"href": f"{self.server.url}/large/{item['oid']}"}}}
            for item in json.loads(self.body)["objects"]
        ]
        self.send({"transfer": "basic", "objects": objects})

    def store(self, oid):
        self.server.large_files[oid] = self.body
        self.send({})

    def commit(self, repo):
        for line in map(json.loads, self.body.splitlines()):
            kind, file = line["key"], line["value"]
            if kind == "deletedFile":
                del self.server.repos[repo][file["path"]]
            elif kind in ("file", "lfsFile"):
                content = base64.b64decode(file["content"]) if kind == "file" else self.server.large_files[file["oid"]]
                self.server.repos[repo][file["path"]] = content
                self.server.uploads.append((repo, file["path"], content))
        revision = self.server.revision(repo)
        self.send({"commitUrl": f"{self.server.url}/{repo}/commit/{revision}", "commitOid": revision})

    def tree(self, repo):
        files = self.server.repos[repo].items()
        self.send([{"type": "file", "path": p, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for p, d in files])

    def info(self, repo):
        files = [{"rfilename": path} for path in self.server.repos[repo]]
        is_private = repo in self.server.private
        self.send({"id": repo, "sha": self.server.revision(repo), "siblings": files, "private": is_private})

    def download(self, repo, path):
        if repo not in self.server.repos:
            return self.send({}, 404, {"X-Error-Code": "RepoNotFound"})
        headers = {"X-Repo-Commit": self.server.revision(repo)}
        if path not in self.server.repos[repo]:
            return self.send({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        data = self.server.repos[repo][path]
        return self.send(data, headers=headers | {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'})

    def log_message(self, *args):
        pass
