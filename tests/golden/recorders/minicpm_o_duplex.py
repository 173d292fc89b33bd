"""MiniCPM-o's duplex loop: each unit's tokens and text, and the hidden states that go to the talker."""

import json
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from tests.golden.recorders.minicpm_o_model import capture_calls, load_model, make_duplex, start_session

_GROUP_SIZE = 256


def record(checkpoint, sessions):
    model, states, metadata = load_model(checkpoint), {}, {}
    for name, session in sessions.items():
        states[name], summaries = _run_session(model, **session)
        metadata[name] = json.dumps(summaries)
    return states, metadata


def _run_session(model, units, seed, instructions, voice, forced_listens):
    """Without a seed, decoding is greedy."""
    duplex = make_duplex(model, force_listen_count=forced_listens)
    start_session(duplex, instructions, voice)
    summaries = []

    def multinomial(probabilities, num_samples):
        # A step samples twice: from the raw probabilities, [vocab], and then from the processed ones, [1, vocab].
        token = _sample_gumbel_max(probabilities.flatten(), [seed, len(finished_steps), probabilities.ndim - 1])
        return token.expand(*probabilities.shape[:-1], num_samples)

    with (
        capture_calls(duplex.decoder, "decode") as finished_steps,
        mock.patch.object(torch, "multinomial", multinomial),
    ):
        for audio, frames in units:
            start = len(duplex.total_ids)
            duplex.streaming_prefill(audio, [Image.fromarray(frame) for frame in frames])
            result = duplex.streaming_generate(decode_mode="greedy" if seed is None else "sampling")
            summaries.append(
                {
                    "tokens": duplex.total_ids[start:],
                    "listens": result["is_listen"],
                    "text": result["text"],
                    "ends": result["end_of_turn"],
                    "spoken": [token for token, _, _ in duplex.total_hidden[-1]],
                }
            )
    return torch.cat([state[0] for unit in duplex.total_hidden for _, state, _ in unit]), summaries


def _sample_gumbel_max(probabilities, seed):
    """Sample with the random numbers that omnirt would use: first a group of tokens, and then one of its members."""
    groups = F.pad(probabilities, (0, -len(probabilities) % _GROUP_SIZE)).view(-1, _GROUP_SIZE)
    noise = torch.from_numpy(np.random.default_rng(seed).gumbel(size=len(groups) + _GROUP_SIZE)).float()
    group = (groups.sum(1).log() + noise[: len(groups)]).argmax()
    return group * _GROUP_SIZE + (groups[group].log() + noise[len(groups) :]).argmax()
