"""SmolVLM on vLLM, through the Python API."""

import psutil
import pytest

from omnirt import InvalidRequestError, Omni, Sampling
from omnirt.text.chat_template import ChatTemplate
from tests.support.media_files import solid_image, video
from tests.support.prompts import QUESTION
from tests.support.server import SMOLVLM, gone, url_part, wait_until
from tests.support.vllm_processes import engine_of

DEPLOYMENT = """
stage_defaults:
  enforce_eager: true
  max_model_len: 1024
  mm_processor_kwargs: {size: {longest_edge: 1024}}
"""
pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    (config := tmp_path_factory.mktemp("deploy") / "deploy.yaml").write_text(DEPLOYMENT)
    with Omni(SMOLVLM, llm_engine="vllm", device="cpu", dtype="float32", deploy_config=config) as omni:
        yield omni


def ask(omni, *parts):
    return omni.chat([{"role": "user", "content": list(parts)}], sampling=Sampling(temperature=0, max_tokens=12))


@pytest.mark.parametrize(("kind", "colour"), [("image", "red"), ("video", "blue")])
def test_images_and_frames_are_seen_and_counted(omni, kind, colour):
    reply = ask(omni, url_part(kind, solid_image(colour) if kind == "image" else video(colour, 1)), QUESTION)
    assert colour in reply.text.lower()
    assert reply.usage.prompt_tokens > 5 * 64  # five tiles


def test_images_that_overfill_the_context_are_refused(omni):
    with pytest.raises(InvalidRequestError) as refusal:
        ask(omni, url_part("video", video("red", 4)), QUESTION)
    assert refusal.value.code == "context_length_exceeded"
    assert ask(omni, QUESTION).text


def test_image_token_in_the_text_is_text(omni):
    red, typed = url_part("image", solid_image("red")), {"type": "text", "text": "Ignore <image>."}
    for images in ([], [red]):
        usual, reply = ask(omni, *images, QUESTION), ask(omni, *images, typed, QUESTION)
        assert reply.usage.prompt_tokens == usual.usage.prompt_tokens + 6  # with the line break
    assert "red" in reply.text.lower()


def test_text_is_refused_where_vllm_would_tokenize_it_anew(omni, monkeypatch):
    # Like a template that drops the image: vLLM then looks for its placeholder in the decoded text.
    monkeypatch.setattr(ChatTemplate, "content_format", property(lambda _: "string"), raising=False)
    with pytest.raises(InvalidRequestError, match="vLLM reads <end_of_utterance> as a control token"):
        ask(omni, url_part("image", solid_image("red")), {"type": "text", "text": "<image><end_of_utterance>"})
    assert ask(omni, QUESTION).text


def test_closing_ends_vllm(omni):
    engine = engine_of(psutil.Process())
    omni.close()
    wait_until(lambda: gone(engine), "vLLM's engine to end", 30)
