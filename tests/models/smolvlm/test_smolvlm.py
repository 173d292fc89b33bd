"""SmolVLM against transformers, on real weights."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.protocol.inputs import ImageInput
from tests.support.decoder_parity import CPU, QUESTIONS, check_every_way, prompt_of
from tests.support.server import SMOLVLM


def drawing(colour, size=(300, 200)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((60, 30, 220, 170), fill=colour)
    return image


@pytest.fixture(scope="module")
def smolvlm():
    pipeline, processor = build_pipeline(ModelSources(SMOLVLM)), AutoProcessor.from_pretrained(SMOLVLM)

    def both(*parts, detailed=False):
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str)] or None
        inputs = processor(text=text, images=images, do_image_splitting=detailed, return_tensors="pt")
        prompt = prompt_of(pipeline, *(p if isinstance(p, str) else ImageInput(np.asarray(p), detailed) for p in parts))
        assert prompt.token_ids == inputs["input_ids"][0].tolist()
        return prompt, inputs

    return pipeline, both


@pytest.mark.extended
def test_smolvlm_equals_transformers(smolvlm):
    pipeline, both = smolvlm
    cases = [both(drawing("red"), "Describe it."), both(drawing("blue"), "Describe it."), both(QUESTIONS[2])]
    reference = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    model = pipeline.stages[0].load(CPU, torch.float32)
    encode, encoded = model.encode, {}

    def once(media):
        """Cache the vision encoder, which takes each image alone and is most of this test's time."""
        if (pixels := media.data.numpy().tobytes()) not in encoded:
            (encoded[pixels],) = encode([media])
        return encoded[pixels]

    model.encode = lambda media: [*map(once, media)]
    prompts, inputs = zip(*cases, strict=True)
    check_every_way(model, prompts, reference, inputs)


def test_tiles_of_several_detailed_images_equal_transformers(smolvlm):
    prompt, inputs = smolvlm[1]("Compare", drawing("red"), "with", drawing("blue", (250, 900)), detailed=True)
    tiles = torch.stack([media.data for media in prompt.media]) / 127.5 - 1
    torch.testing.assert_close(tiles, inputs["pixel_values"][0])
    assert len(tiles) == 13 + 9


def test_image_token_in_the_text_is_text(smolvlm):
    pipeline, question = smolvlm[0], "Is <image> or <fake_token_around_image> a tag?<end_of_utterance>"
    tokenizer, image = pipeline.stages[0].checkpoint.tokenizer, ImageInput(np.asarray(drawing("red")))
    usual, typed = (prompt_of(pipeline, text, image) for text in ("Hello", question))
    assert tokenizer.decode(typed.token_ids) == tokenizer.decode(usual.token_ids).replace("Hello", question)
    assert typed.token_ids[typed.media[0].offset - 2 :] == usual.token_ids[usual.media[0].offset - 2 :]
    assert set(typed.token_ids[1 : typed.media[0].offset - 2]).isdisjoint(tokenizer.added_tokens_decoder)
