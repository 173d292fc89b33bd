"""Qwen3-Omni's pipeline, which turns a chat or a text to speak into stage requests."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.mel import SAMPLE_RATE
from omnirt.models.qwen3_omni.code2wav.spec import Code2WavSpec
from omnirt.models.qwen3_omni.talker.model import TalkerInput
from omnirt.models.qwen3_omni.talker.spec import TalkerOptions, TalkerSpec
from omnirt.models.qwen3_omni.thinker.model import ThinkerInput
from omnirt.models.qwen3_omni.thinker.processing import build_prompt, build_speech_prompts
from omnirt.models.qwen3_omni.thinker.spec import ThinkerSpec
from omnirt.pipelines.omni import CODE2WAV, TALKER, THINKER, OmniPipeline
from omnirt.protocol.inputs import ChatInput, ChatMessage, SpeechInput
from omnirt.protocol.payload import to_payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, StageRequest, TokenInputs
from omnirt.text.segmenter import SentenceSplitter

# The talker was trained only on answers, so a text to speak is presented as the answer to this prompt.
_READ_ALOUD_PROMPT = "<|im_start|>user\nRead this aloud: {}<|im_end|>\n"
# The rules of the system prompt that Qwen's authors recommend for speech. Without one the thinker writes long
# Markdown, which the talker reads badly.
VOICE_PROMPT = (
    "You are a virtual voice assistant, without gender or age, in a conversation with the user.\n"
    'When the user says "I" or "we", that is the user, and "you" is you. Answer from your own side, and do not repeat '
    "the user's pronouns except in a quotation.\n"
    "Talk as you would face to face: naturally, plainly, and in at most 50 words. Use no lists and no formal wording.\n"
    "Write only the words that the user should hear. Describe no actions, feelings or sounds, and use no asterisks, "
    "brackets or other such symbols.\n"
    "Answer what the user says or writes, rather than describing a video.\n"
    "Keep to the user's language unless you are asked for another.\n"
    "If you cannot hear, see or understand something, or the user only makes a remark, ask a short question."
)
_PASSAGE_BYTES = 900  # in UTF-8; about a minute of speech in any script


class Qwen3OmniPipeline(OmniPipeline):
    """Thinker, talker and code2wav. A text chat uses only the first; text to speech, only the other two."""

    input_sample_rate = SAMPLE_RATE
    max_video_frame_size = 1024
    talker_reads_prompt = True

    def __init__(self, checkpoint: Checkpoint, voice: str | None) -> None:
        self._config: Any = checkpoint.config
        self._thinker = ThinkerSpec(checkpoint)
        if self._config.enable_audio_output:
            self._talker = TalkerSpec(checkpoint)
            super().__init__(self._thinker, [self._talker, Code2WavSpec(checkpoint)], self._talker.voices)
        else:
            super().__init__(self._thinker)
        if voice is not None:
            if self._voices is None:
                raise ConfigError(f"the voice {voice} is set, but {self.name} has no talker")
            self._voices.set_default(voice)

    def chat(self, chat: ChatInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        assert isinstance(chat.voice, str | None)
        voice = None if chat.voice is None else self.find_voice(chat.voice)
        if voice is not None and not any(message.role == "system" for message in chat.messages):
            chat = dataclasses.replace(chat, messages=[ChatMessage("system", [VOICE_PROMPT]), *chat.messages])
        thinker, parts = self._thinker.process_media_chat(chat, sampling[THINKER])
        if voice is None:
            prompt, speech = Append(build_prompt(parts)), []
        else:
            config = self._config
            inputs, talker_prompt = build_speech_prompts(parts, config.im_start_token_id, config.user_token_id)
            prompt = Append(inputs, to_payload(ThinkerInput(talker_prompt)))
            talker = StageRequest(TALKER, sampling[TALKER], processor_options=to_payload(TalkerOptions(voice)))
            speech = [talker, _code2wav_request(sampling)]
        return [replace(thinker, updates=[prompt, EndInput()], min_prompt_tokens=len(prompt.inputs.token_ids)), *speech]

    def speak(self, speech: SpeechInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        assert isinstance(speech.voice, str)
        tokenizer, speaker = self._talker.prompt_tokenizer, self._talker.speakers[self.find_voice(speech.voice)]
        updates = []
        for text in _split_passages(speech.text):
            prompt = TokenInputs(tokenizer.encode(tokenizer.format(_READ_ALOUD_PROMPT, text)))
            passage = TalkerInput(tokenizer.encode([text]), complete=True, speaker=speaker)
            updates.append(Append(prompt, to_payload(passage)))
        return [StageRequest(TALKER, sampling[TALKER], [*updates, EndInput()]), _code2wav_request(sampling)]


def _split_passages(text: str) -> list[str]:
    """Pack whole sentences into passages. A longer sentence is cut between words, or failing that anywhere."""
    sentences, passages = SentenceSplitter("sentence"), [""]
    for sentence in (*sentences.write(text), *sentences.end()):
        characters = _PASSAGE_BYTES * len(sentence) // len(sentence.encode())
        for part in textwrap.wrap(sentence, characters, break_on_hyphens=False):
            joined = f"{passages[-1]} {part}".lstrip()
            if len(joined.encode()) <= _PASSAGE_BYTES:
                passages[-1] = joined
            else:
                passages.append(part)
    return [passage for passage in passages if passage]


def _code2wav_request(sampling: Sequence[SamplingParams]) -> StageRequest:
    return StageRequest(CODE2WAV, sampling[CODE2WAV], processor_options={}, emits=True)
