"""One try at one window of a recording: whether to believe it, and the segments that it gives."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.models.whisper.alignment import group_words, token_frames
from omnirt.models.whisper.network import FRAME_SAMPLES, SAMPLE_RATE
from omnirt.models.whisper.pauses import WINDOW_SAMPLES, seconds_of_sound, steady
from omnirt.models.whisper.speech import Evidence, Stretch
from omnirt.models.whisper.vocabulary import Vocabulary
from omnirt.protocol.stage import Segment, Word

# The encoder's cost follows its context, so a short clip is first heard in a short one. Any closer and it loops.
_SHORTEST_CONTEXT_S, _MARGIN_S = 10, 2
_CUT_TOKENS_PER_SECOND = 12
_TAIL_S = 0.3  # So much of a word may follow its segment's end.
# The makers' thresholds for a text that loops, a text that is a guess, and a window without speech.
_LOOPING, _UNSURE, _NO_SPEECH = 2.4, -1.0, 0.6
_SURELY_NO_SPEECH = 0.85  # Odd voices and hard translations pass the makers' two thresholds.
_SPOKEN_TOKENS_PER_SECOND = 7  # Below this, a speaker may really be saying the same thing again and again.
# Where the detector is in doubt, what Whisper must show: its most for no speech, and its least for one language and
# for the text's mean log-probability.
_PROOF = {Evidence.FAIR: (0.7, 0.0, -1.3), Evidence.WEAK: (0.65, 0.5, -1.0), Evidence.NONE: (0.4, 0.8, -0.7)}
_SLACK = 2 * SAMPLE_RATE // 5  # Whisper's times are off by up to this much.


@dataclass(slots=True)
class Window:
    samples: Tensor
    offset: int  # in samples, from the start of the recording
    timed: bool
    temperature: float
    cut: bool
    evidence: Evidence = Evidence.STRONG  # of speech. With less, this try is only to find out whether there is any.
    stretches: Sequence[Stretch] = ()  # of speech, from the window's start; empty if they are unknown
    room: int = 0  # how many tokens the decoder's context has left
    opened: bool = False  # the language and task tokens are fed
    language: int = 0
    no_speech_prob: float = 0.0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of each of them
    logprob: float = 0.0
    complete: bool = False
    encoded: Tensor | None = None  # until it is opened
    looks: dict[int, dict[int, Tensor]] = field(default_factory=dict)  # token, then layer: [heads, frames]

    def __post_init__(self) -> None:
        self.cut = self.cut and self._cut_length() < WINDOW_SAMPLES

    def again(self, timed: bool, temperature: float) -> "Window":
        """Another try, in the whole context."""
        return Window(self.samples, self.offset, timed, temperature, False, self.evidence, self.stretches)

    def context(self) -> Tensor:
        return F.pad(self.samples, (0, (self._cut_length() if self.cut else WINDOW_SAMPLES) - len(self.samples)))

    @property
    def spent(self) -> bool:
        plausible = _CUT_TOKENS_PER_SECOND * self._padded_seconds if self.cut else self.room
        return len(self.tokens) >= min(self.room, plausible)

    @property
    def avg_logprob(self) -> float:
        return self.logprob / (len(self.tokens) + 1)

    def may_be_speech(self, language_prob: float) -> bool:
        """Before any text is written."""
        if self.evidence is Evidence.STRONG:
            return True
        most_no_speech, least_language, _ = _PROOF[self.evidence]
        return self.no_speech_prob <= most_no_speech and language_prob >= least_language

    def proves_speech(self, text: str) -> bool:
        worded = self.complete and any(map(str.isalnum, text)) and not self._loops(text)
        return worded and self.avg_logprob >= _PROOF[self.evidence][2]

    def silent(self) -> bool:
        if steady(self.samples):
            return self.no_speech_prob > _NO_SPEECH
        return self.no_speech_prob > _SURELY_NO_SPEECH and self.avg_logprob < _UNSURE

    def doubtful(self, text: str) -> bool:
        if self.cut:
            unsure = self.avg_logprob < _UNSURE or steady(self.samples)
            return not self.complete or unsure or _repeats(text)
        return self._loops(text)

    def _loops(self, text: str) -> bool:
        runs_on = not self.complete or len(self.tokens) > _SPOKEN_TOKENS_PER_SECOND * self._padded_seconds
        return runs_on and _compression_ratio(text) > _LOOPING

    def segments(self, vocabulary: Vocabulary) -> tuple[list[Segment], int]:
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
        times = [self._seconds(frame * FRAME_SAMPLES) for frame in self._token_frames(frames)]
        language, ratio = vocabulary.languages[self.language], _compression_ratio(vocabulary.decode(tokens))
        segments, reached = [], 0
        for a, b, first_frame, last_frame in bounds:
            if not (text := vocabulary.decode(tokens[a:b])).strip():
                continue
            start, end = self._within_speech(first_frame * FRAME_SAMPLES, last_frame * FRAME_SAMPLES)
            start = max(start, reached)
            reached = max(start, min(end, covered))
            span = self._seconds(start), self._seconds(reached)
            words = group_words(tokens[a:b], times[a : b + 1], vocabulary.decode, language) if times else []
            written = zip(tokens[a:b], self.logprobs[a:b], strict=True)
            segments.append(
                Segment(
                    text=text,
                    start=span[0],
                    end=span[1],
                    language=language,
                    seek=self.offset * 100 // SAMPLE_RATE,
                    tokens=tokens[a:b],
                    temperature=self.temperature,
                    avg_logprob=self.avg_logprob,
                    compression_ratio=ratio,
                    no_speech_prob=self.no_speech_prob,
                    words=[self._fitted(word, *span) for word in words],
                    language_code=vocabulary.codes[self.language],
                    logprobs=[(vocabulary.token_bytes(token), p) for token, p in written if token < vocabulary.end],
                )
            )
        return segments, covered

    def _within_speech(self, start: int, end: int) -> Stretch:
        """Whisper's times take in the pauses on either side, and may reach a little into the speech beyond them."""
        own = [(a, b) for a, b in self.stretches if min(b, end) - max(a, start) > min(_SLACK, (b - a) / 2)]
        if not own:
            return start, end
        first, last = own[0][0], own[-1][1]
        return first if first >= start - _SLACK else start, last if last <= end + _SLACK else end

    def _fitted(self, word: Word, earliest: float, latest: float) -> Word:
        """Alignment gives each pause to a word beside it."""
        start, end = (round(time * SAMPLE_RATE) - self.offset for time in (word.start, word.end))
        overlaps = [(max(a, start), min(b, end)) for a, b in self.stretches if a < end and b > start]
        start, end = max(overlaps, key=lambda overlap: overlap[1] - overlap[0], default=(start, end))
        first, last = (min(max(self._seconds(at), earliest), latest) for at in (start, end))
        return Word(word.word, first, last)

    def _cut_length(self) -> int:
        seconds = max(_SHORTEST_CONTEXT_S, -(-len(self.samples) // SAMPLE_RATE) + _MARGIN_S)
        return seconds * SAMPLE_RATE

    def _seconds(self, sample: int) -> float:
        return round((self.offset + min(sample, len(self.samples))) / SAMPLE_RATE, 2)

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
