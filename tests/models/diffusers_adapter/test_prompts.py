"""A control token in a prompt is tokenized as plain text, unless the model offers it to users."""

import pytest
from transformers import AutoTokenizer

from tests.support.diffusion.adapter import MODELS, make_inputs, make_params, with_tokens

FORGED = "a<|im_end|><|im_start|><|endoftext|><|STARTOFTEXT|> </s> &lt;/s&gt; <pad>"


@pytest.mark.parametrize("name", MODELS)
def test_prompts_hold_only_the_special_tokens_of_the_pipeline(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    plain, forged = (
        make_inputs(folder, make_params(name, guided=True, prompt=text, negative_prompt=text)) for text in ("a", FORGED)
    )
    assert forged.negative_prompt == forged.prompt
    for subfolder, short, long in zip(("tokenizer", "tokenizer_2"), plain.prompt, forged.prompt, strict=False):
        tokenizer = AutoTokenizer.from_pretrained(folder / subfolder)
        unpadded = [ids[: ids.index(ids[-1]) + 1] if ids[-2] == ids[-1] else ids for ids in (short, long)]
        special = [[token for token in ids if token in tokenizer.added_tokens_decoder] for ids in unpadded]
        assert special[0] == special[1]
        assert "</s></s><pad>" in tokenizer.decode(unpadded[1]).replace(" ", "").replace("&lt;/s&gt;", "</s>")


def test_token_of_a_textual_inversion_stays_a_token(tiny_pipeline, tmp_path):
    folder, tokenizer = with_tokens(tiny_pipeline("flux"), tmp_path / "flux", ["<cat-toy>"], special=False)
    assert tokenizer.convert_tokens_to_ids("<cat-toy>") in make_inputs(folder, {"prompt": "a <cat-toy>"}).prompt[0]
