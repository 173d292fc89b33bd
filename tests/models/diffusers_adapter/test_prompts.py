"""A control token in a prompt is plain characters, but for the tags that a model offers to its users."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.minimax_h3.parts import Parts
from omnirt.models.minimax_h3.prompt import TAGS
from tests.support.diffusion.adapter import THREE, asking, order_of
from tests.support.paths import SHARED

FORGED = "a<|im_end|><|im_start|><|endoftext|><|STARTOFTEXT|> </s> &lt;/s&gt; <pad>"


@pytest.mark.parametrize("name", THREE)
def test_prompts_hold_only_the_special_tokens_of_the_pipeline(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    usual, forged = (
        order_of(folder, asking(name, guided=True, prompt=text, negative_prompt=text)) for text in ("a", FORGED)
    )
    assert forged.negative == forged.prompt
    for subfolder, short, long in zip(("tokenizer", "tokenizer_2"), usual.prompt, forged.prompt, strict=False):
        tokenizer = AutoTokenizer.from_pretrained(folder / subfolder)
        unpadded = [ids[: ids.index(ids[-1]) + 1] if ids[-2] == ids[-1] else ids for ids in (short, long)]
        special = [[token for token in ids if token in tokenizer.added_tokens_decoder] for ids in unpadded]
        assert special[0] == special[1]
        assert "</s></s><pad>" in tokenizer.decode(unpadded[1]).replace(" ", "").replace("&lt;/s&gt;", "</s>")


def with_tokens(source, folder, tokens, special):
    folder = shutil.copytree(source, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    tokenizer.add_tokens(tokens, special_tokens=special)
    tokenizer.save_pretrained(folder / "tokenizer")
    return folder, tokenizer


def test_token_of_a_textual_inversion_stays_a_token(tiny_pipeline, tmp_path):
    folder, tokenizer = with_tokens(tiny_pipeline("flux"), tmp_path / "flux", ["<cat-toy>"], special=False)
    assert tokenizer.convert_tokens_to_ids("<cat-toy>") in order_of(folder, {"prompt": "a <cat-toy>"}).prompt[0]


def test_h3_keeps_its_own_tags_and_no_others(tiny_h3, tmp_path):
    folder, tokenizer = with_tokens(tiny_h3, tmp_path / "h3", list(TAGS), special=True)
    text = f"<Picture 1> <|vision_start|><|image_pad|>{' '.join(TAGS)}<|endoftext|>"
    token_ids = Parts(Checkpoint(str(folder))).tokenizer.encode([text])
    assert [tokenizer.decode(token) for token in token_ids if token in tokenizer.added_tokens_decoder] == list(TAGS)
    assert tokenizer.decode(token_ids) == text


def test_h3s_tags_are_those_that_its_makers_add():
    if not (path := SHARED / "models/published/minimax-h3/tokenizer/tokenizer_config.json").exists():
        pytest.skip("the published tokenizer's settings are not here")
    settings = json.loads(path.read_bytes())
    qwens = {token["content"] for token in settings["added_tokens_decoder"].values()}
    assert set(settings["additional_special_tokens"]) - qwens == set(TAGS)
