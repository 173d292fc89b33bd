"""Loads a tiny checkpoint into the classes of OpenBMB/MiniCPM-o-Demo, in float32 on the CPU."""

import json
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import transformers
from MiniCPMO45.configuration_minicpmo import MiniCPMOConfig
from MiniCPMO45.modeling_minicpmo import MiniCPMO, MiniCPMODuplex
from MiniCPMO45.processing_minicpmo import MiniCPMAAudioProcessor, MiniCPMOProcessor, MiniCPMVImageProcessor
from MiniCPMO45.tokenization_minicpmo_fast import MiniCPMOTokenizerFast
from safetensors.torch import load_file


def load_model(checkpoint):
    settings = json.loads((checkpoint / "config.json").read_text())
    # With `stream_input`, the clips of one message share the embeddings of their concatenation.
    config = MiniCPMOConfig(**settings | {"torch_dtype": "float32", "stream_input": True})
    model = MiniCPMO(config).eval()
    shards = [load_file(path) for path in checkpoint.glob("*.safetensors")]
    model.load_state_dict({name: tensor for shard in shards for name, tensor in shard.items()})
    model.processor = _make_processor(
        MiniCPMVImageProcessor.from_pretrained(checkpoint), MiniCPMOTokenizerFast.from_pretrained(checkpoint)
    )
    return model


def _make_processor(image_processor, tokenizer):
    return MiniCPMOProcessor(image_processor, MiniCPMAAudioProcessor(), tokenizer)


def make_duplex(model, **options):
    """Wrap `model` in the duplex loop, whose constructor would load its own in bfloat16, with a vocoder."""
    # Streaming changes the audio processor's floor for good, so each session needs a new one.
    processor = _make_processor(model.processor.image_processor, model.processor.tokenizer)
    with (
        mock.patch.object(MiniCPMO, "from_pretrained", return_value=model),
        mock.patch.object(MiniCPMOProcessor, "from_pretrained", return_value=processor),
        mock.patch.object(transformers.AutoTokenizer, "from_pretrained", return_value=processor.tokenizer),
        mock.patch.object(transformers.AutoConfig, "from_pretrained", return_value=model.config),
        mock.patch.object(model, "to"),
        mock.patch.object(model, "init_tts"),
    ):
        model.reset_session()
        return MiniCPMODuplex("", generate_audio=False, device="cpu", **options)


def start_session(duplex, instructions, voice):
    """Prefill the system message, which ends with the voice if there is one."""
    before, after = f"<|im_start|>system\n{instructions}", "<|im_end|>"
    if voice is not None:
        before, after = f"{before}\n<|audio_start|>", f"<|audio_end|>{after}"
    duplex.prepare(before, after, voice)


@contextmanager
def capture_calls(target, method):
    """Yield a list that gets the positional arguments, the keyword arguments and the result of each call."""
    calls, original = [], getattr(target, method)

    def call(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(SimpleNamespace(args=args, kwargs=kwargs, result=result))
        return result

    with mock.patch.object(target, method, call):
        yield calls
