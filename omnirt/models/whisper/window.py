"""One try at one window of a recording: whether to believe it, and the segments that it gives."""

import re
import zlib
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.models.whisper.alignment import group_words, token_frames
from omnirt.models.whisper.network import FRAME_SAMPLES, SAMPLE_RATE
from omnirt.models.whisper.pauses import WINDOW_SAMPLES, seconds_of_sound, steady
from omnirt.models.whisper.vocabulary import Vocabulary
from omnirt.runtime.messages import Segment

# The encoder's cost follows its context, so a short clip is first heard in a short one. Any closer and it loops.
_SHORTEST_CONTEXT_S, _MARGIN_S = 10, 2
_CUT_TOKENS_PER_SECOND = 12
_TAIL_S = 0.3  # So much of a word may follow its segment's end.
# The makers' thresholds for a text that loops, a text that is a guess, and a window without speech.
_LOOPING, _UNSURE, _NO_SPEECH = 2.4, -1.0, 0.6
_SURELY_NO_SPEECH = 0.85  # Odd voices and hard translations pass the makers' two thresholds.
_SPOKEN_TOKENS_PER_SECOND = 7  # Below this, a speaker may really be saying the same thing again and again.


@dataclass(slots=True)
class Window:
    samples: Tensor
    offset: int  # in samples, from the start of the recording
    timed: bool
    temperature: float
    cut: bool
    room: int = 0  # how many tokens the decoder's context has left
    opened: bool = False  # the language and task tokens are fed
    language: int = 0
    no_speech_prob: float = 0.0
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    complete: bool = False
    looks: dict[int, dict[int, Tensor]] = field(default_factory=dict)  # token, then layer: [heads, frames]

    def __post_init__(self) -> None:
        self.cut = self.cut and self._cut_length() < WINDOW_SAMPLES

    def again(self, timed: bool, temperature: float) -> "Window":
        """Another try, in the whole context."""
        return Window(self.samples, self.offset, timed, temperature, cut=False)

    def context(self) -> Tensor:
        return F.pad(self.samples, (0, (self._cut_length() if self.cut else WINDOW_SAMPLES) - len(self.samples)))

    @property
    def spent(self) -> bool:
        plausible = _CUT_TOKENS_PER_SECOND * self._padded_seconds if self.cut else self.room
        return len(self.tokens) >= min(self.room, plausible)

    @property
    def avg_logprob(self) -> float:
        return self.logprob / (len(self.tokens) + 1)

    def silent(self) -> bool:
        if steady(self.samples):
            return self.no_speech_prob > _NO_SPEECH
        return self.no_speech_prob > _SURELY_NO_SPEECH and self.avg_logprob < _UNSURE

    def doubtful(self, text: str) -> bool:
        if self.cut:
            unsure = self.avg_logprob < _UNSURE or steady(self.samples)
            return not self.complete or unsure or _repeats(text)
        runs_on = not self.complete or len(self.tokens) > _SPOKEN_TOKENS_PER_SECOND * self._padded_seconds
        return runs_on and _compression_ratio(text) > _LOOPING

    def segments(self, vocabulary: Vocabulary, language: str) -> tuple[list[Segment], int]:
        """The segments, and how many samples they cover. What the model stopped short of is left to the next window."""
        tokens, first = self.tokens, vocabulary.first_timestamp
        frames = -(-len(self.samples) // FRAME_SAMPLES)
        bounds, opened = [], 0
        for index, token in enumerate(tokens):
            if token >= first and index > opened and tokens[index - 1] < first:
                bounds.append((opened, index + 1, tokens[opened] - first, token - first))
                opened = index + 1
        covered = len(self.samples)
        reached = bounds[-1][3] * FRAME_SAMPLES if bounds else 0
        if reached and (
            not self.complete or (opened + 1 == len(tokens) and seconds_of_sound(self.samples, reached) > _TAIL_S)
        ):
            covered = min(covered, reached)
        elif opened < len(tokens):
            bounds.append((opened, len(tokens), max(0, tokens[opened] - first), frames))
        times = [self._seconds(frame) for frame in self._token_frames(frames)]
        ratio = _compression_ratio(vocabulary.decode(tokens))
        segments = [
            Segment(
                text=text,
                start=self._seconds(start),
                end=self._seconds(end),
                language=language,
                seek=self.offset * 100 // SAMPLE_RATE,
                tokens=tokens[a:b],
                temperature=self.temperature,
                avg_logprob=self.avg_logprob,
                compression_ratio=ratio,
                no_speech_prob=self.no_speech_prob,
                words=group_words(tokens[a:b], times[a : b + 1], vocabulary.decode, language) if times else [],
            )
            for a, b, start, end in bounds
            if (text := vocabulary.decode(tokens[a:b])).strip()
        ]
        return segments, covered

    def _cut_length(self) -> int:
        seconds = max(_SHORTEST_CONTEXT_S, -(-len(self.samples) // SAMPLE_RATE) + _MARGIN_S)
        return seconds * SAMPLE_RATE

    def _seconds(self, frame: int) -> float:
        return round((self.offset + min(frame * FRAME_SAMPLES, len(self.samples))) / SAMPLE_RATE, 2)

    @property
    def _padded_seconds(self) -> float:
        return 1 + len(self.samples) / SAMPLE_RATE

    def _token_frames(self, frames: int) -> list[int]:
        if not self.looks:
            return []
        scores = torch.stack([torch.cat(list(layers.values())) for layers in self.looks.values()], dim=1)
        return [*token_frames(scores[:, :, :frames].cpu()), frames]


def _compression_ratio(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))


def _repeats(text: str) -> bool:
    """Whether a word or phrase comes twice running. A speaker who did repeat it costs only a second try."""
    words = re.findall(r"\w+", text.lower())
    return any(
        words[at : at + size] == words[at + size : at + 2 * size]
        for size in range(1, len(words) // 2 + 1)
        for at in range(len(words) - 2 * size + 1)
    )
