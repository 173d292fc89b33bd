"""What the families whose chat model takes audio itself have in common."""

from collections.abc import Sequence

from msgspec.structs import replace

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.whisper.spec import WhisperSpec
from omnirt.pipelines.base import Pipeline
from omnirt.pipelines.cascade import CascadePipeline
from omnirt.protocol.inputs import AudioInput, TranscriptionParams
from omnirt.protocol.stage import SamplingParams, StageRequest


class OmniPipeline(Pipeline):
    """It makes no transcripts, unless a speech recognition model stands beside it. No chat goes through that one."""

    end_to_end = True
    _asr: CascadePipeline | None = None

    def add_asr(self, checkpoint: Checkpoint) -> None:
        """As the last stage, so that the model's own keep their ids in deploy files."""
        if checkpoint.json("config.json", required=False).get("model_type") != "whisper":
            raise ConfigError(f"--asr {checkpoint.source}: this is no Whisper model; try openai/whisper-base")
        self._asr = CascadePipeline([WhisperSpec(checkpoint)], None, None)
        self.tasks = {**self.tasks, "transcription": len(self.stages)}
        self.stages = [*self.stages, *self._asr.stages]

    def warm_up(self) -> None:
        if self._asr:
            self._asr.warm_up()

    def transcribe(
        self, sound: AudioInput, options: TranscriptionParams, sampling: Sequence[SamplingParams]
    ) -> list[StageRequest]:
        assert self._asr is not None
        first = self.tasks["transcription"]
        return [replace(hop, stage=first + hop.stage) for hop in self._asr.transcribe(sound, options, sampling[first:])]
