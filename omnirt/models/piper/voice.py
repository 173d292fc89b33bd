"""Runs one Piper voice on onnxruntime."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from piper import PiperConfig, PiperVoice

from omnirt.models.piper.partition import PartitionedSession, convolution_sizes
from omnirt.models.piper.upsampler import detach_upsampler
from omnirt.text.normalizer import load_normalizer

_NOISE = "request_noise"
_NOISE_SIZE = 131071  # a prime, so that no two channels start at the same place in the table
_SINGLE_THREAD_PARTS = 12  # of the text encoder, duration predictor and flow; more threads need fewer
_MAX_PHONEMES = 300  # Time and memory grow faster than length, and a few digits can expand to many phonemes.


class PiperSynthesizer:
    """One loaded voice. Unlike piper-tts's own class, it takes a seed and can pause within a sentence."""

    def __init__(self, path: Path, language: str, threads: int) -> None:
        config = json.loads(path.with_suffix(".onnx.json").read_bytes())
        self._config = PiperConfig.from_dict(config)
        self._speaker_id: int = config.get("default_speaker_id", 0)  # Older releases of piper-tts do not read it.
        self.normalize = load_normalizer(language)
        model, options = _with_noise_input(path), _session_options(threads)
        self._upsampler = detach_upsampler(model, _session_options(threads))
        options.enable_cpu_mem_arena = False  # Each voice would keep the memory of its longest sentence.
        parts = math.ceil(_SINGLE_THREAD_PARTS / max(2, threads))
        self._session = PartitionedSession(model, options, convolution_sizes(model.graph), parts)
        self._phonemizer = PiperVoice(None, self._config)
        self.sample_rate: int = self._config.sample_rate

    def synthesize(self, text: str, seed: Sequence[int]) -> Iterator[tuple[NDArray[np.float32], float] | None]:
        """Yield a few seconds of audio at a time, with the fraction of the text that remains.

        It yields None wherever other work may run. The volume is not normalised, or it would jump between clauses.
        """
        config, generator = self._config, np.random.default_rng(seed)
        phrases = list(self._phonemize(text))
        total = remaining = sum(map(len, phrases))
        for phonemes in phrases:
            remaining -= len(phonemes)
            ids = self._phonemizer.phonemes_to_ids(phonemes)
            inputs: dict[str, NDArray[Any]] = {
                "input": np.array([ids], np.int64),
                "input_lengths": np.array([len(ids)], np.int64),
                "scales": np.array([config.noise_scale, config.length_scale, config.noise_w_scale], np.float32),
                _NOISE: generator.standard_normal(_NOISE_SIZE, np.float32),
            }
            if config.num_speakers > 1:
                inputs["sid"] = np.array([self._speaker_id], np.int64)
            output = yield from self._session.run(inputs)
            if self._upsampler is None:
                yield output.ravel().clip(-1, 1), remaining / total
                continue
            yield None
            for window in self._upsampler(output):
                yield window and (window[0].clip(-1, 1), (remaining + window[1] * len(phonemes)) / total)

    def _phonemize(self, text: str) -> Iterator[list[str]]:
        # Piper would read what stands in double brackets as phonemes.
        for sentence in self._phonemizer.phonemize(text.replace("[", " ").replace("]", " ")):
            rest = [phoneme for phoneme in sentence if phoneme in self._config.phoneme_id_map]
            while rest:
                cut = len(rest)
                if cut > _MAX_PHONEMES:
                    cut = next((at for at in range(_MAX_PHONEMES, 0, -1) if rest[at] == " "), _MAX_PHONEMES)
                yield rest[:cut]
                rest = rest[cut:]


def _session_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Threads that spin after a call would take the cores from the next stage's step.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _with_noise_input(path: Path) -> onnx.ModelProto:
    """Load the graph, and make it read its noise from an input: all requests would share onnxruntime's generator."""
    model = onnx.load(path)
    graph, nodes = model.graph, []
    graph.input.append(helper.make_tensor_value_info(_NOISE, onnx.TensorProto.FLOAT, [_NOISE_SIZE]))
    zero, one, size = (f"{_NOISE}/{value}" for value in (0, 1, _NOISE_SIZE))
    for name, value in ((zero, 0), (one, 1), (size, _NOISE_SIZE)):
        graph.initializer.append(numpy_helper.from_array(np.array(value, np.int64), name))
    for node in graph.node:
        if node.op_type != "RandomNormalLike":
            nodes.append(node)
            continue
        shape, count, indices, wrapped, flat = (f"{node.output[0]}/{step}" for step in range(5))
        nodes += [
            helper.make_node("Shape", [node.input[0]], [shape]),
            helper.make_node("Size", [node.input[0]], [count]),
            helper.make_node("Range", [zero, count, one], [indices]),
            helper.make_node("Mod", [indices, size], [wrapped]),
            helper.make_node("Gather", [_NOISE, wrapped], [flat]),
            helper.make_node("Reshape", [flat, shape], [node.output[0]]),
        ]
    del graph.node[:]
    graph.node.extend(nodes)
    return model
