"""A mock of the Hub on loopback, with the one repository acme/tiny."""

import contextlib
import hashlib
import os

from tests.support.loopback import QuietHandler, serving

MAIN, V2 = "a" * 40, "b" * 40


class _Hub(QuietHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = {"main": MAIN, "v2": V2}.get(revision, revision)
        body, headers = b"", {"X-Repo-Commit": commit}
        if repository.startswith("/api/"):
            headers = {"X-Error-Code": "EntryNotFound"}
        elif repository != "/acme/tiny":
            headers = {"X-Error-Code": "GatedRepo" if "gated" in repository else "RepoNotFound"}
        elif commit not in self.server.commits:
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif not (file := self.server.commits[commit] / name).is_file():
            headers["X-Error-Code"] = "EntryNotFound"
        else:
            body = file.read_bytes()
            headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
        self.send_response(404 if "X-Error-Code" in headers else 200)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        return body


@contextlib.contextmanager
def mock_hub(commits, home):
    """`commits` maps `MAIN` or `V2` to a directory. Gives the environment for a client."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with serving(_Hub, commits=commits) as hub:
        yield inherited | {"HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1", "HF_HOME": str(home)}
