"""The arguments of each recorder: the tests' own weights and inputs, as plain data that needs no omnirt to load.

Each function takes an empty folder, for a tiny checkpoint.
"""

import numpy as np
from safetensors.torch import load_file

from omnirt.models.minicpm_o.code2wav.tiny import write_code2wav
from omnirt.models.minicpm_o.tiny import write_minicpm_o
from omnirt.protocol.inputs import AudioInput, ImageInput
from tests.support import minicpm_o_chats as chats
from tests.support import minicpm_o_code2wav as code2wav
from tests.support import minicpm_o_duplex as duplex
from tests.support.cosyvoice3_vocoder import GOLDEN
from tests.support.minicpm_o_talker import thinker_tokens


def cosyvoice3_features(folder):
    """A noisy chirp, with a silence that reaches the floor of each kind of spectrogram."""
    time = np.arange(4900) / 16000
    noise = np.random.default_rng(0).standard_normal(len(time))
    samples = 0.3 * np.sin(2 * np.pi * (100 + 9000 * time) * time) + 0.01 * noise + 0.02
    samples[2000:4000] = 0
    return {"samples": samples.astype(np.float32)}


def cosyvoice3_vocoder(folder):
    """The file holds its own weights and inputs, so only its outputs are recorded again."""
    return {"tensors": {name: tensor for name, tensor in load_file(GOLDEN).items() if not name.startswith("out.")}}


def minicpm_o_code2wav(folder):
    turns = {}
    for seed, (name, (voice_length, unit_sizes)) in enumerate(code2wav.RECORDED.items()):
        voice = code2wav.made_up_voice(voice_length)
        units = [code2wav.codes(index, size).data for index, size in enumerate(unit_sizes, 1)]
        turns[name] = {"seed": seed, "voice": (voice.tokens, voice.mel, voice.speaker), "units": units}
    return {
        "checkpoint": write_code2wav(folder, **code2wav.RECORDED_SIZES),
        "turns": turns,
        "mel_stride": code2wav.MEL_STRIDE,
        "audio_stride": code2wav.AUDIO_STRIDE,
    }


def minicpm_o_duplex(folder):
    """The sessions that `assert_session_matches_the_reference` opens."""
    seed = 2
    units = [
        (duplex.second(seed, unit), [duplex.frame(unit + n) for n in range(duplex.FRAMES.get(unit, 0))])
        for unit in range(36)
    ]
    voice = np.concatenate([duplex.second(99, 0), duplex.second(99, 1)])
    sampled = {"units": units, "seed": seed, "instructions": "Streaming Omni Conversation.", "voice": voice}
    sessions = {
        "sampled": sampled | {"forced_listens": 2},
        "greedy": {"units": units[:10], "seed": None, "instructions": "Be brief.", "voice": None, "forced_listens": 0},
    }
    return {"checkpoint": write_minicpm_o(folder), "sessions": sessions}


def minicpm_o_talker(folder):
    """The cases of `test_likeliest_codes_and_their_probabilities_match_the_reference`."""
    turns = [(3, [4, 0, 19, 3]), (11, [4, 0, 19, 3]), (5, [6])]
    return {
        "checkpoint": write_minicpm_o(folder),
        "streamed_answers": {"answer23": thinker_tokens(7, 23), "answer20": thinker_tokens(2, 20)},
        "whole_answers": {"whole10": thinker_tokens(7, 10)},
        "turns": [[thinker_tokens([seed, n], size) for n, size in enumerate(sizes)] for seed, sizes in turns],
    }


def minicpm_o_thinker(folder):
    """The cases of `tests/models/minicpm_o/test_thinker.py`."""
    return {
        "checkpoint": write_minicpm_o(folder),
        "image_sizes": chats.SIZES,
        "image": chats.pixels(960, 540),
        "clip": chats.samples(2.37),
        "long_clip": chats.samples(31.55, 1),
        "session_audio": chats.session_audio(),
        "prefix": ("Be brief.", chats.samples(1.2, 3)),
        "chats": {name: _chat_arguments(messages) for name, messages in chats.CHATS.items()},
    }


def _chat_arguments(messages):
    """The arguments of the upstream `chat`, with pixels in place of each image."""
    parts = [part for message in messages for part in message.parts]
    is_video = any(isinstance(part, ImageInput) and part.time is not None for part in parts)
    return {
        "msgs": [{"role": message.role, "content": _content(message.parts)} for message in messages],
        "omni_mode": any(isinstance(part, AudioInput) and part.soundtrack for part in parts),
        "use_image_id": not is_video,
        "max_slice_nums": 1 if is_video else None,
    }


def _content(parts):
    """A soundtrack is cut into seconds, and each follows its frame. The tests' videos have one frame a second."""
    content = []
    for part in parts:
        if isinstance(part, ImageInput):
            content.append(part.pixels)
        elif isinstance(part, AudioInput) and part.soundtrack:
            for second, start in enumerate(range(0, len(part.samples), 16000)):
                content.insert(2 * second + 1, part.samples[start : start + 16000])
        else:
            content.append(part if isinstance(part, str) else part.samples)
    return content
