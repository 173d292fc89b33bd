"""A Pipecat voice agent on a running omnirt server: one spoken turn, from a WAV file to a WAV file.

    pip install pipecat-ai==1.15.0  # in an environment of its own, since it pins protobuf
    python examples/pipecat_turn.py question.wav answer.wav

For a live agent, keep `llm` and the pipeline, and put a Pipecat transport in place of the two files.
"""

import asyncio
import os
import sys
import wave

import soundfile
from loguru import logger
from pipecat.frames.frames import InputAudioRawFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

RATE, FRAME_S = 24_000, 0.02


async def send_audio(worker, pcm, rate, answer_finished):
    """Send the recording in real time, and then silence, from which the server detects the end of the turn."""
    size = 2 * round(rate * FRAME_S)
    while pcm or not answer_finished.is_set():
        audio, pcm = pcm[:size] or bytes(size), pcm[size:]
        await worker.queue_frame(InputAudioRawFrame(audio, rate, num_channels=1))
        await asyncio.sleep(FRAME_S)


class WavOutput(BaseOutputTransport):
    """Writes the answer to a WAV file, where a live agent would play it."""

    def __init__(self, file):
        super().__init__(TransportParams(audio_out_enabled=True, audio_out_end_silence_secs=0))
        self._file = file

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        self._file.writeframes(frame.audio)
        return True


async def run_turn(question, rate, answer):
    llm = OpenAIRealtimeLLMService(
        base_url=os.environ.get("OMNIRT_REALTIME_URL", "ws://127.0.0.1:8000/v1/realtime"),  # Pipecat adds `?model=`.
        api_key=os.environ.get("OMNIRT_API_KEY", "unused"),
        settings=OpenAIRealtimeLLMService.Settings(
            system_instruction="You are a helpful assistant. Keep your answers short.",
            session_properties=events.SessionProperties(
                audio=events.AudioConfiguration(
                    input=events.AudioInput(transcription=events.InputAudioTranscription())
                ),
                max_output_tokens=60,
            ),
        ),
    )
    user, assistant = LLMContextAggregatorPair(LLMContext())
    worker = PipelineWorker(
        Pipeline([user, llm, WavOutput(answer), assistant]),
        params=PipelineParams(audio_in_sample_rate=rate, audio_out_sample_rate=RATE),
        idle_timeout_secs=60,
    )
    pipeline_started, user_finished, answer_finished = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @worker.event_handler("on_pipeline_started")
    async def on_started(worker, frame):
        pipeline_started.set()

    @worker.event_handler("on_pipeline_error")
    async def on_error(worker, frame):
        await worker.cancel()

    @user.event_handler("on_user_turn_message_added")
    async def on_question(aggregator, message):
        print(f"user: {message.content}")

    # A pause in the recording ends a turn too. The speech after it interrupts that answer, so wait for the next.
    @user.event_handler("on_user_turn_started")
    async def on_speech(aggregator, strategy):
        user_finished.clear()
        answer_finished.clear()

    @user.event_handler("on_user_turn_stopped")
    async def on_silence(aggregator, strategy, message):
        user_finished.set()

    @assistant.event_handler("on_assistant_turn_stopped")
    async def on_answer(aggregator, message):
        if message.content:
            print(f"assistant: {message.content}")
            if user_finished.is_set():
                answer_finished.set()

    async def ask():
        await pipeline_started.wait()
        await send_audio(worker, question, rate, answer_finished)
        await worker.stop_when_done()

    runner = WorkerRunner()
    await runner.add_workers(worker)
    ask_task = asyncio.create_task(ask())
    await runner.run()
    ask_task.cancel()
    return answer_finished.is_set()


if len(sys.argv) != 3:
    sys.exit(__doc__)
logger.remove()
logger.add(sys.stderr, level="WARNING")
samples, rate = soundfile.read(sys.argv[1], dtype="int16", always_2d=True)
with wave.open(sys.argv[2], "wb") as file:
    file.setparams((1, 2, RATE, 0, "NONE", ""))
    if not asyncio.run(run_turn(samples[:, 0].tobytes(), rate, file)):
        sys.exit("the server gave no answer")
