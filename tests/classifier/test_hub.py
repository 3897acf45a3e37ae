"""Publishing and fetching a model, against a stand-in for the hub on this machine."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from coregate import PromptClassifier
from coregate.classifier.engine import loading


class StandIn(BaseHTTPRequestHandler):
    """As much of the hub's API as one repository, me/model, needs."""

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            hub.created = json.loads(body)
            if hub.private is None:  # like the hub, it never changes an existing repository
                hub.private = "private" in body.decode()
            return self.answer({"url": f"{hub.url}/me/model"})
        if "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [file | plain for file in json.loads(body)["files"]]})
        if "/commit/" not in self.path:
            return self.answer({})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.files[line["value"]["path"]]
        hub.commit = hashlib.sha1(body).hexdigest()
        return self.answer({"commitUrl": f"{hub.url}/me/model/commit/x", "commitOid": hub.commit})

    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        if "/me/model" not in path:
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        if "/resolve/" in path:
            if (content := hub.files.get(path.split("/", 5)[5])) is None:
                return self.answer({}, 404, {"X-Error-Code": "EntryNotFound"})
            return self.answer(content, 200, {"ETag": hashlib.sha1(content).hexdigest()})
        if "/tree/" in path:
            listed = [
                {"type": "file", "path": name, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for name, x in hub.files.items()
            ]
            return self.answer(listed)
        siblings = [{"rfilename": name} for name in hub.files]
        about = {"id": "me/model", "sha": hub.commit, "private": hub.private}
        return self.answer(about | {"siblings": siblings})

    do_HEAD = do_GET

    def answer(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        always = {"Content-Length": len(body), "X-Repo-Commit": self.server.commit}
        for name, value in (always | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.url, server.files = f"http://127.0.0.1:{server.server_port}", {}
        server.commit, server.private = "0" * 40, None
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_pushed_model_comes_back_and_a_second_replaces_it(make, rows, hub):
    first, second = (make(train_backbone=True, steps=1, seed=seed).fit(rows) for seed in (0, 1))
    first.push_to_hub("me/model", token="stand-in")
    assert "private" in json.dumps(hub.created) and b"coregate" in hub.files["README.md"]
    hub.files["README.md"] = b"Edited on the hub."
    assert second.push_to_hub("me/model", token="stand-in") == hub.commit
    assert len({name.split("/")[0] for name in hub.files if name.startswith("weights-")}) == 1
    assert hub.files["README.md"] == b"Edited on the hub."
    fetched = PromptClassifier.from_pretrained("me/model", device="cpu")
    assert fetched.predict_proba(rows).equals(second.predict_proba(rows))


def test_a_private_model_never_goes_to_a_public_repository(make, hub):
    hub.private, model = False, make(train_backbone=True)
    with pytest.raises(ValueError, match="is public, so nothing was uploaded"):
        model.push_to_hub("me/model", token="stand-in")
    assert not hub.files
    model.push_to_hub("me/model", private=False, token="stand-in")
    assert "coregate.json" in hub.files


def test_a_push_replaces_our_own_files_alone_and_holds_no_local_path(make, hub, tiny):
    make(train_backbone=True).push_to_hub("me/model", token="stand-in")
    theirs = {"weights-notes.md": b"Mine.", "weights-old/a.txt": b"Mine too."}
    hub.files |= theirs
    words = {"spam": "yes", "ham": "no"}
    make(train_backbone=True, label_words=words).push_to_hub("me/model", token="stand-in")
    assert theirs.items() <= hub.files.items() and b"spam" in hub.files["README.md"]
    assert not [name for name, x in hub.files.items() if bytes(tiny["gpt2"].parent) in x]


def test_the_token_reaches_the_backbone(make, tmp_path, monkeypatch):
    def load(auto, name, **options):
        tokens.append(options["token"])
        return real(auto, name, **options)

    make().save(tmp_path)
    tokens, real = [], loading._load
    monkeypatch.setattr(loading, "_load", load)
    PromptClassifier.from_pretrained(tmp_path, token="stand-in")
    assert tokens == ["stand-in"] * 3  # for the config, the tokenizer and the weights


def test_what_cannot_be_pushed_or_fetched_is_named(make, hub, tmp_path):
    with pytest.raises(ValueError, match="which nobody else could load"):
        make().push_to_hub("me/model", token="stand-in")
    with pytest.raises(ValueError, match="'me/absent' is neither a folder nor within reach"):
        PromptClassifier.from_pretrained("me/absent")
    make().save(tmp_path / "local")
    assert PromptClassifier.from_pretrained(tmp_path / "local").settings == make().settings
