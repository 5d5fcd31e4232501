"""Runs through a real llama-server, with a checkpoint whose answers are known."""

import json
import urllib.request

import numpy as np
import pytest
from PIL import Image

from counterprobe.errors import InputError
from counterprobe.grounding import Grounding, Question, look
from counterprobe.grounding.served.chat import data_url
from counterprobe.grounding.settings import SHORT_ANSWER
from tests.grounding.llama_server import PROGRAM, llama_server
from tests.grounding.tiny_gguf import write_checkpoint
from tests.grounding.toy import scene

pytestmark = pytest.mark.skipif(
    not PROGRAM, reason="Needs llama-server on the PATH, or named by COUNTERPROBE_LLAMA_SERVER."
)
KEY = "a-key-for-the-test"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gguf"))


@pytest.fixture(scope="module")
def server(checkpoint):
    options = "--mmproj", checkpoint[1], "--alias", "tiny", "--api-key", KEY, "-np", 2
    with llama_server(checkpoint[0], *options) as (address, _):
        yield address


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("COUNTERPROBE_API_KEY", KEY)


def tinted(number):
    tint = Image.new("RGB", (64, 64), "red" if number % 2 else "lime")
    return Image.blend(scene(number), tint, 0.3)


def questions(is_red):
    return [Question(tinted(n), "Is it red?", "yes" if is_red(n) else "no") for n in range(24)]


def test_the_image_is_found_where_it_matters_with_the_servers_own_scores(server, go):
    run = go(Grounding(questions(lambda n: n % 2), "tiny", server=server, previews=1))
    assert [found.verdict for found in run.findings.values()] == ["above", "above"]
    assert run.metrics["accuracy"] == 1
    assert run.recorded["server"]["sees"]
    assert run.recorded["server"]["image_tokens"] > 0
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(tinted(1))}},
        {"type": "text", "text": f"Is it red?\n{SHORT_ANSWER}"},
    ]
    body = {"messages": [{"role": "user", "content": parts}], "logprobs": True, "max_tokens": 1}
    request = urllib.request.Request(
        f"{server}/chat/completions", json.dumps(body).encode(), {"Authorization": f"Bearer {KEY}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        first = json.load(response)["choices"][0]["logprobs"]["content"][0]
    listed = {token["token"]: token["logprob"] for token in first["top_logprobs"]}
    assert run.table("samples")["score"][1] == pytest.approx(listed["Yes"] - listed["No"], abs=0.02)


def test_it_is_not_found_where_the_answers_do_not_depend_on_it(server, go):
    run = go(Grounding(questions(lambda n: n % 4 < 2), "tiny", server=server, previews=1))
    assert {found.verdict for found in run.findings.values()} == {"unclear"}


def test_a_look_finds_the_red_tile(server):
    image = Image.new("RGB", (64, 64), (128, 128, 128))
    image.paste("red", (32, 16, 48, 32))
    seen = look("tiny", image, "Is it red?", server=server, method="pixels")
    assert (seen.answer, np.unravel_index(seen.cells.argmax(), (4, 4))) == ("Yes", (1, 2))


def test_a_wrong_name_key_or_model_is_one_message(server, checkpoint, go, monkeypatch):
    asked = questions(bool)[:4]
    with pytest.raises(InputError, match="has only tiny, not huge"):
        go(Grounding(asked, "huge", server=server))
    with llama_server(checkpoint[0]) as (blind, _), pytest.raises(InputError, match="mmproj"):
        go(Grounding(asked, "tiny", server=blind))
    monkeypatch.setenv("COUNTERPROBE_API_KEY", "another")
    with pytest.raises(InputError, match="refuses the key"):
        go(Grounding(asked, "tiny", server=server))
