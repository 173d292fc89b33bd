"""The interface of a speech recognition family."""

from abc import abstractmethod

import numpy as np

from omnirt.pipelines.base import StageSpec
from omnirt.protocol.inputs import AudioInput, TranscriptionParams
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import EndInput, StageRequest, Update

ASR_SAMPLE_RATE = 16000


class ASRSpec(StageSpec):
    """A stage that transcribes audio. Its model outputs `Segment`s, and ends one answer for each recording."""

    name = "asr"

    @abstractmethod
    def make_input(self, audio: AudioInput, params: TranscriptionParams) -> Update:
        """Validate `params`, and build the stage's input for one recording, which is mono at `ASR_SAMPLE_RATE`."""

    def warm_up(self) -> None:
        """Load what `make_input` needs."""
        self.make_input(AudioInput(np.zeros(1, np.float32)), TranscriptionParams("en"))

    def stage_request(
        self, stage: int, audio: AudioInput, params: TranscriptionParams, sampling: SamplingParams
    ) -> StageRequest:
        """Build the request whose transcript goes to the client."""
        return StageRequest(stage, sampling, [self.make_input(audio, params), EndInput()], emits=True)
