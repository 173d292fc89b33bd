"""MiniCPM-o's image slicing, encoders, prompts and thinker. The larger tensors are strided, as the tests read them."""

from unittest import mock

import numpy as np
import torch
from PIL import Image

from tests.golden.recorders.minicpm_o_model import capture_calls, load_model, make_duplex, start_session


def record(checkpoint, image_sizes, image, clip, long_clip, session_audio, prefix, chats):
    model = load_model(checkpoint)
    image_inputs = model.processor.process_image([Image.fromarray(image)], max_slice_nums=9)
    results = {
        "slicing": torch.tensor([_slice_sizes(model, size) for size in image_sizes], dtype=torch.int32),
        "buckets": torch.cat([_position_buckets(model, patches) for patches in range(1, 101)]).to(torch.uint8),
        "picture": model.get_vision_embedding(image_inputs)[0][:, ::8],
        "clip": _encode_clip(model, clip),
        "long clip": _encode_clip(model, long_clip)[::7],
    }
    for name, arguments in chats.items():
        results |= {f"{name}.{key}": tensor for key, tensor in _chat(model, **arguments).items()}

    duplex = make_duplex(model)
    with capture_calls(duplex.decoder, "feed") as calls:
        start_session(duplex, *prefix)
    results["prefix"] = torch.cat([call.args[0] for call in calls])[:, ::8]
    # Only the audio encoder matters here, so the thinker is not run.
    with (
        capture_calls(model, "get_audio_embedding_streaming") as calls,
        mock.patch.object(duplex.decoder, "feed", return_value=(None, None)),
    ):
        for second in session_audio:
            duplex.streaming_prefill(second)
    results["call"] = torch.stack([call.result[0][0] for call in calls])[:, :, ::8]
    return results


def _slice_sizes(model, size):
    """The overview's width and height, the grid's columns and rows, and a slice's width and height."""
    overview, slices, grid = model.processor.image_processor.slice_image(Image.new("L", size))
    return [*overview.size, *grid, *slices[-1][-1].size] if grid else [*overview.size, 0, 0, 0, 0]


def _position_buckets(model, patches):
    """The position ids of an image that is one patch high."""
    embeddings = model.vpm.embeddings
    pixels = torch.zeros(1, 3, embeddings.patch_size, patches * embeddings.patch_size)
    with capture_calls(embeddings.position_embedding, "forward") as calls:
        embeddings(pixels, torch.ones(1, 1, patches, dtype=torch.bool), torch.tensor([[1, patches]], dtype=torch.int32))
    return calls[0].args[0][0]


def _encode_clip(model, samples):
    (segments,) = model.get_audio_embedding(model.processor.process_audio([samples]), model.config.audio_chunk_length)
    return torch.cat(segments)


def _chat(model, msgs, **options):
    """Six greedy tokens with their logits, and the hidden states at which the first five are the input."""
    for message in msgs:
        message["content"] = [
            Image.fromarray(part) if isinstance(part, np.ndarray) and part.ndim == 3 else part
            for part in message["content"]
        ]
    with capture_calls(model, "generate") as calls:
        model.chat(msgs=msgs, max_new_tokens=6, do_sample=False, num_beams=1, repetition_penalty=1.0, **options)
    _, outputs = calls[0].result
    states = torch.stack([layers[-1][0, -1] for layers in outputs.hidden_states])
    return {
        "prompt": calls[0].kwargs["input_ids"][0].int(),
        "tokens": outputs.sequences[0].int(),
        "logits": model.llm.lm_head(states)[:, ::1000],
        "states": states[1:],
    }
