"""Reading and loading from a small Hub that the tests serve on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

from geomhooks import GeometryError, RepresentationGeometry
from geomhooks.models.loading import get_revision, load_model
from tests import tiny
from tests.models import variants

FIRST_COMMIT, SECOND_COMMIT = "a" * 40, "b" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        match self.path.partition("?")[0].split("/")[1:]:
            case ["api", "models", "owner", "model", "tree", revision]:
                files = (self.server.root / self.resolve_revision(revision)).iterdir()
                tree = [{"type": "file", "path": f.name, "size": 1, "oid": f.name} for f in files]
                self.send_content("tree", json.dumps(tree).encode())
            case ["api", "models", "owner", "model"]:
                self.send_model_info("main")
            case ["api", "models", "owner", "model", "revision", revision]:
                self.send_model_info(revision)
            case ["owner", "model", "resolve", revision, name]:
                commit = self.resolve_revision(revision)
                path = self.server.root / commit / name
                if self.command == "GET" and "range" not in self.headers:
                    self.server.downloaded.append(name)
                self.send_content(name, path.read_bytes() if path.exists() else None, commit)
            case _:
                self.send_content(self.path, None)

    do_GET = do_HEAD

    def resolve_revision(self, revision):
        hub = self.server
        commit = hub.main if revision == "main" else revision
        hub.main = hub.next_main or hub.main
        return commit

    def send_model_info(self, revision):
        info = {"id": "owner/model", "sha": self.resolve_revision(revision)}
        self.send_content("info", json.dumps(info).encode())

    def send_content(self, name, content, commit=""):
        """Sends `content`, a 404 if it is None, or the status in `server.failures[name]`."""
        hub = self.server
        status = hub.failures.get(name, 404 if content is None else 200)
        body = content if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        if status == 404 and not hub.is_mirror:  # Mirrors omit this header.
            self.send_header("X-Error-Code", "EntryNotFound")
        if status == 401:
            self.send_header("X-Error-Code", hub.error_code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for seed, commit in enumerate((FIRST_COMMIT, SECOND_COMMIT)):
        tiny.model("llama", seed).save_pretrained(tmp_path / commit, max_shard_size="24KB")
    tiny.tokenizer().save_pretrained(tmp_path / FIRST_COMMIT)
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root, server.main, server.next_main = tmp_path, FIRST_COMMIT, None
        server.failures, server.downloaded, server.requests = {}, [], []
        server.is_mirror, server.error_code = False, ""
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda _: None)  # Skips the client's retry delays.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetch_geometry(**options):
    return RepresentationGeometry.from_checkpoint("owner/model", **options)


def compute_basis(seed):
    return RepresentationGeometry.from_hf(tiny.model("llama", seed)).basis


@pytest.mark.parametrize("is_mirror", [False, True])
def test_files_come_from_one_commit_and_one_shard_is_downloaded(hub, is_mirror):
    hub.is_mirror = is_mirror
    hub.next_main = SECOND_COMMIT  # A push just after the first request.
    geometry = fetch_geometry()
    assert geometry.basis == compute_basis(0) and geometry.tokenizer_json is not None
    assert len(list((hub.root / FIRST_COMMIT).glob("*.safetensors"))) > 1
    assert sum(name.endswith(".safetensors") for name in hub.downloaded) == 1
    pushed = fetch_geometry()
    assert pushed.basis == compute_basis(1) and pushed.tokenizer_json is None
    assert fetch_geometry(revision=FIRST_COMMIT).basis == compute_basis(0)


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "model.safetensors.index.json", "tokenizer.json"]
)
def test_failed_request_is_not_treated_as_absent_file(hub, name, status):
    if name == "model.safetensors":  # It takes precedence over the shards.
        tiny.model("llama", seed=1).save_pretrained(hub.root / "single")
        (hub.root / "single" / name).rename(hub.root / FIRST_COMMIT / name)
    hub.failures[name] = status
    with pytest.raises(GeometryError, match=f"Can't fetch .*{name}.* of 'owner/model': .*{status}"):
        fetch_geometry()


def test_cached_checkpoint_is_readable_offline(hub, monkeypatch):
    hub.main = SECOND_COMMIT
    fetch_geometry()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    geometry = fetch_geometry()
    assert geometry.basis == compute_basis(1) and geometry.tokenizer_json is None


@pytest.mark.parametrize("request_name", ["info", "tree"])
def test_failed_file_listing_is_an_error(hub, request_name):
    hub.failures[request_name] = 503
    with pytest.raises(GeometryError, match="Can't fetch .*503"):
        fetch_geometry()


def test_cached_checkpoint_is_readable_during_outage(hub):
    tiny.model("llama").save_pretrained(hub.root / FIRST_COMMIT)
    fetch_geometry()
    hub.failures = {"info": 503, "tree": 503}
    assert fetch_geometry().basis == compute_basis(0)


def test_cache_without_file_list_is_trusted_only_offline(hub, monkeypatch):
    for path in (hub.root / FIRST_COMMIT).glob("[cm]*"):  # The configuration and the weights.
        hf_hub_download("owner/model", path.name)
    hub.failures["tree"] = 503
    with pytest.raises(GeometryError, match="503"):
        fetch_geometry()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_geometry().basis == compute_basis(0)


def test_uncached_file_is_an_error_offline(hub, monkeypatch):
    hub.failures["tokenizer.json"] = 403
    with pytest.raises(GeometryError, match="403"):
        fetch_geometry()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(GeometryError, match="Can't fetch tokenizer.json"):
        fetch_geometry()


def load_from_hub():
    return load_model("owner/model", None, "cpu", "float32")


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("read", [fetch_geometry, load_from_hub])
def test_pickled_weights_are_rejected_without_conversion(hub, read, is_mirror):
    hub.is_mirror = is_mirror
    for path in (hub.root / FIRST_COMMIT).glob("model*"):
        path.unlink()
    torch.save(tiny.model("llama").state_dict(), hub.root / FIRST_COMMIT / "pytorch_model.bin")
    with pytest.raises(GeometryError, match="only as pytorch_model.bin"):
        read()
    assert "pytorch_model.bin" not in hub.downloaded
    assert not [path for path in hub.requests if "discussions" in path or "refs" in path]


def test_load_model_uses_recorded_commit(hub):
    tiny.model("llama").save_pretrained(hub.root / FIRST_COMMIT)
    hub.next_main = SECOND_COMMIT
    model, _ = load_from_hub()
    assert get_revision(model.config) == FIRST_COMMIT
    assert RepresentationGeometry.from_hf(model).basis == compute_basis(0)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_hub_adapter_loads_without_model_config(hub, is_mirror):
    hub.is_mirror, hub.main = is_mirror, "c" * 40
    live = variants.lora(hub.root / hub.main, modules_to_save=["lm_head"])
    model, _ = load_from_hub()
    bases = [RepresentationGeometry.from_hf(source).basis for source in (live, model)]
    assert bases == [fetch_geometry().basis] * 2 and get_revision(model.config) == hub.main


@pytest.mark.parametrize(
    ("error_code", "file_name", "expected"),
    [
        ("GatedRepo", "config.json", "is gated.*hf auth login"),
        ("GatedRepo", "model.safetensors.index.json", "gated"),
        ("RepoNotFound", "config.json", "Repository Not Found"),
    ],
)
def test_authorization_error_names_its_cause(hub, error_code, file_name, expected):
    hub.error_code, hub.failures[file_name] = error_code, 401
    with pytest.raises(GeometryError, match=expected):
        fetch_geometry()
    with pytest.raises(GeometryError, match=expected):
        load_from_hub()
