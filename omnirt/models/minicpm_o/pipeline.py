"""Builds the stage requests for MiniCPM-o: a chat, reading aloud, or a duplex session."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from omnirt.errors import InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.media.encode import resample
from omnirt.models.common.mel import SAMPLE_RATE
from omnirt.models.common.multimodal import FeatureCache
from omnirt.models.minicpm_o.code2wav.spec import Code2WavSpec
from omnirt.models.minicpm_o.duplex.processor import THINKER_SAMPLING, MiniCpmDuplex
from omnirt.models.minicpm_o.duplex.thinker import DuplexThinkerSpec
from omnirt.models.minicpm_o.payloads import TalkerOptions, ThinkerInput
from omnirt.models.minicpm_o.talker.spec import TalkerSpec
from omnirt.pipelines.omni import CODE2WAV, TALKER, THINKER, OmniPipeline
from omnirt.protocol.inputs import AudioInput, ChatInput, ChatMessage, DuplexConfig, ReferenceAudio, SpeechInput
from omnirt.protocol.payload import to_payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, StageRequest, Update

# The talker knows a voice only from the thinker's states. The model card's prompts put these around the recording:
# one pair for an assistant, and one for reading aloud in any language.
_ASSISTANT_PROMPT = (
    "Clone the voice in the provided audio prompt.",
    "As an assistant, you will speak using this voice style.",
)
_READING_PROMPT = "模仿音频样本的音色并生成新的内容。", "请用这种声音风格来为用户提供帮助。 直接作答，不要有冗余内容"
_READ_THIS = "请朗读以下内容。 "


class MiniCpmOPipeline(OmniPipeline):
    """Every request starts at the thinker, even text to speak: the talker needs its hidden states."""

    input_sample_rate = SAMPLE_RATE
    max_video_frame_size = 1280
    reference_sample_rate = Code2WavSpec.reference_sample_rate
    needs_transcript = False
    natively_duplex = True
    duplex_sampling = (THINKER_SAMPLING,)

    def __init__(self, checkpoint: Checkpoint, voice: str | None) -> None:
        self._thinker = DuplexThinkerSpec(checkpoint)
        self._code2wav = Code2WavSpec(self._thinker.checkpoint)
        super().__init__(self._thinker, [TalkerSpec(self._thinker.checkpoint), self._code2wav], self._code2wav.voices)
        self._resampled = FeatureCache()
        if voice is not None:
            self._code2wav.voices.set_default(voice)

    def chat(self, chat: ChatInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        speech = []
        if chat.voice is not None:
            speech = self._speech_requests(chat.voice, sampling, TalkerOptions())
            chat = replace(chat, messages=self._add_voice_prompt(chat.messages, chat.voice, _ASSISTANT_PROMPT))
        thinker, prompt = self._thinker.process_media_chat(chat, sampling[THINKER])
        updates = [Append(prompt, to_payload(ThinkerInput(speaks=bool(speech)))), EndInput()]
        return [msgspec.structs.replace(thinker, updates=updates, min_prompt_tokens=len(prompt.token_ids)), *speech]

    def speak(self, speech: SpeechInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        """The thinker is asked to read the text aloud, and its answer is forced to be that text."""
        text, voice = speech.text.strip(), speech.voice
        messages = self._add_voice_prompt([ChatMessage("user", [_READ_THIS + text])], voice, _READING_PROMPT)
        _, prompt = self._thinker.process_media_chat(ChatInput(messages, voice), SamplingParams())
        answer = self._thinker.prompt_tokenizer.encode([text])
        length, context = len(prompt.token_ids) + len(answer), self._thinker.max_context
        if length > context:
            cause = f"reading it takes {length} tokens, and the model's context is {context}; send it in parts"
            raise InvalidRequestError(cause, "input", "context_length_exceeded")
        updates: list[Update] = [Append(prompt, to_payload(ThinkerInput(forced_tokens=answer))), EndInput()]
        thinker = StageRequest(THINKER, SamplingParams(temperature=0), updates)
        return [thinker, *self._speech_requests(voice, sampling, TalkerOptions())]

    def duplex(self, config: DuplexConfig, sampling: Sequence[SamplingParams]) -> MiniCpmDuplex:
        thinker = StageRequest(THINKER, sampling[THINKER], emits=True)
        if config.voice is None:
            return MiniCpmDuplex(self._thinker, config, None, [thinker])
        speech = self._speech_requests(config.voice, sampling, TalkerOptions(duplex=True, rollover=config.rollover))
        return MiniCpmDuplex(self._thinker, config, self._voice_samples(config.voice), [thinker, *speech])

    def _voice_samples(self, voice: str | ReferenceAudio) -> NDArray[np.float32]:
        """The voice's recording at the thinker's rate. It stays the same array, so that its features stay cached."""
        samples = self._code2wav.voices.reference(voice).samples
        return self._resampled.get_or_compute(
            "voice", [samples], lambda: resample(samples, self.reference_sample_rate, SAMPLE_RATE)
        )

    def _speech_requests(
        self, voice: str | ReferenceAudio, sampling: Sequence[SamplingParams], options: TalkerOptions
    ) -> list[StageRequest]:
        talker = StageRequest(TALKER, sampling[TALKER], processor_options=to_payload(options))
        return [talker, self._code2wav.stage_request(CODE2WAV, voice, options.duplex, sampling[CODE2WAV])]

    def _add_voice_prompt(
        self, messages: list[ChatMessage], voice: str | ReferenceAudio, prompt: tuple[str, str]
    ) -> list[ChatMessage]:
        """Put the voice at the start of the system message, unless the caller has put a recording there already."""
        has_system = bool(messages) and messages[0].role == "system"
        system, rest = (messages[0].parts, messages[1:]) if has_system else ([], messages)
        if any(isinstance(part, AudioInput) for part in system):
            return messages
        return [ChatMessage("system", [prompt[0], AudioInput(self._voice_samples(voice)), prompt[1], *system]), *rest]
