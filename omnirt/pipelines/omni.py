"""The interface of an omni family: a whole pipeline whose chat model takes audio directly."""

from collections.abc import Sequence

from omnirt.pipelines.asr import ASRSpec
from omnirt.pipelines.base import Pipeline
from omnirt.protocol.inputs import AudioInput, TranscriptionParams
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import StageRequest


class OmniPipeline(Pipeline):
    """A pipeline that needs no transcripts to chat. It can transcribe only if an ASR stage is added."""

    end_to_end = True
    _asr: ASRSpec | None = None

    def add_asr(self, asr: ASRSpec) -> None:
        """Add it as the last stage, so that the model's own stages keep their ids in deploy files."""
        self._asr = asr
        self.tasks = {**self.tasks, "transcription": len(self.stages)}
        self.stages = [*self.stages, asr]

    def warm_up(self) -> None:
        if self._asr:
            self._asr.warm_up()

    def transcribe(
        self, audio: AudioInput, params: TranscriptionParams, sampling: Sequence[SamplingParams]
    ) -> list[StageRequest]:
        assert self._asr is not None
        stage = self.tasks["transcription"]
        return [self._asr.stage_request(stage, audio, params, sampling[stage])]
