"""A prompt whose spoken parts are not transcribed yet, and the edge that completes it."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from omnirt.protocol.stage import Append, MultiModalItem, OutputItem, Segment, TokenInputs, Update
from omnirt.runner.input_processor import StageInputProcessor
from omnirt.text.prompt_tokenizer import Prompt


class PromptTemplate(Struct, frozen=True):
    pieces: list[list[str | int]]  # each a `Prompt`; a transcript goes between each two
    media: list[MultiModalItem] = []  # in order, without their offsets


class TranscriptInputProcessor(StageInputProcessor):
    def __init__(
        self, draft: PromptTemplate, tokenize: Callable[[Prompt, Sequence[MultiModalItem]], TokenInputs]
    ) -> None:
        self._draft = draft
        self._tokenize = tokenize
        self._transcripts = [""]

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        self._transcripts[-1] += "".join(item.text for item in items if isinstance(item, Segment))
        return []

    def end(self) -> list[Update]:
        self._transcripts.append("")
        return []

    def finish(self) -> list[Update]:
        pairs = zip(self._draft.pieces, self._transcripts, strict=True)
        prompt = [part for piece, transcript in pairs for part in (*piece, transcript.strip())]
        return [Append(self._tokenize(prompt, self._draft.media))]

    def reset(self) -> list[Update]:
        self._transcripts = [""]
        return []
