"""Backbones from a hub that fails, which a local server stands in for."""

import hashlib
import http.server
import json
import threading
import time
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants

from lit_tasks import UserError
from lit_tasks.vision.backbones import from_transformers
from lit_tasks.vision.preprocessing import IMAGENET_MEAN
from lit_tasks.weights import weights_file
from tests.helpers import write

NAME, PROCESSOR = "maker/model", "preprocessor_config.json"
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "image_size": 32}
MISSING = (404, "EntryNotFound")


@pytest.fixture
def hub(monkeypatch):
    """Maps each file's name to its JSON, or to a status and the hub's code for it."""
    files = {"config.json": transformers.ViTConfig(**SIZES).to_dict(), PROCESSOR: HALVES}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer = files.get(self.path.rpartition("/")[2], MISSING)
            (status, code), body = (
                (answer, b"") if isinstance(answer, tuple) else ((200, ""), json.dumps(answer).encode())
            )
            self.send_response(status)
            headers = {"X-Repo-Commit": "1" * 40, "ETag": hashlib.sha1(body).hexdigest(), "X-Error-Code": code}
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        cache = str(Path("hub").absolute())
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": cache,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between retries
        yield files
        server.shutdown()


def mean_of(name=NAME):
    return from_transformers.create(name, pretrained=False, image_size=None).spec["mean"]


@pytest.mark.parametrize(("answer", "reason"), [((403, ""), "denies access"), ((503, ""), "error 503")])
def test_a_hub_error_never_changes_the_normalisation(hub, monkeypatch, answer, reason):
    hub[PROCESSOR] = answer
    with pytest.raises(UserError, match=reason):
        mean_of()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="offline mode"):
        mean_of()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub[PROCESSOR] = HALVES
    assert mean_of() == [0.5] * 3


def test_a_model_without_the_file_is_normalised_as_for_imagenet_offline_too(hub, monkeypatch):
    del hub[PROCESSOR]
    assert mean_of() == list(IMAGENET_MEAN)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert mean_of() == list(IMAGENET_MEAN)


def test_the_settings_may_be_within_a_processors():
    transformers.ViTConfig(**SIZES).save_pretrained("folder")
    write("folder/processor_config.json", json.dumps({"image_processor": HALVES}))
    assert mean_of("folder") == [0.5] * 3


@pytest.mark.parametrize("fetch", [mean_of, lambda: weights_file(NAME, ("config.json",))])
@pytest.mark.parametrize(
    ("answer", "reason"), [((401, "GatedRepo"), "Ask for access"), ((401, "RepoNotFound"), "knows no such model")]
)
def test_a_gated_or_unknown_model_is_named_as_such(hub, fetch, answer, reason):
    hub["config.json"] = answer
    with pytest.raises(UserError, match=f"{reason}.*hf auth login"):
        fetch()
