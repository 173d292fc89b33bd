"""The blocking Python API: `AsyncOmni` on an event loop of its own."""

import asyncio
import threading
from collections.abc import Awaitable, Generator, Sequence
from typing import Any, Self, TypeVar

from omnirt.api.async_omni import AsyncOmni, Messages, PathLike, References, Timestamps
from omnirt.engine.outputs import Picture, Reply, Speech, Transcript, Video
from omnirt.engine.requests.sampling import Sampling
from omnirt.errors import EngineError
from omnirt.protocol.inputs import ReasoningEffort

T = TypeVar("T")


class Omni:
    """Runs a model in worker processes, without a server. The model is loaded when the constructor returns.

    The methods are those of `AsyncOmni`, but they block. Calls from several threads are batched together.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        asr: PathLike | None = None,
        llm: PathLike | None = None,
        tts: PathLike | None = None,
        llm_engine: str | None = None,
        device: str = "auto",
        dtype: str | None = None,
        deploy_config: PathLike | None = None,
        allowed_local_media_path: PathLike | None = None,
        allow_private_media_urls: bool = False,
        data_dir: PathLike | None = None,
    ) -> None:
        self._omni = AsyncOmni(
            model,
            asr=asr,
            llm=llm,
            tts=tts,
            llm_engine=llm_engine,
            device=device,
            dtype=dtype,
            deploy_config=deploy_config,
            allowed_local_media_path=allowed_local_media_path,
            allow_private_media_urls=allow_private_media_urls,
            data_dir=data_dir,
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="omnirt", daemon=True)
        self._thread.start()
        try:
            self._wait(self._omni.__aenter__())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers. Calls in progress raise `EngineError`."""

        async def shut_down() -> None:
            await self._omni.__aexit__()
            await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
            await self._loop.shutdown_asyncgens()

        if not self._loop.is_closed():
            self._wait(shut_down())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def voices(self) -> list[str]:
        return self._omni.voices()

    def chat(
        self,
        messages: Messages,
        *,
        voice: str | None = None,
        sampling: Sampling | None = None,
        reasoning_effort: ReasoningEffort | None = None,
        normalize: bool = True,
    ) -> Reply:
        return self._wait(
            self._omni.chat(
                messages, voice=voice, sampling=sampling, reasoning_effort=reasoning_effort, normalize=normalize
            )
        )

    def chat_stream(
        self,
        messages: Messages,
        *,
        voice: str | None = None,
        sampling: Sampling | None = None,
        reasoning_effort: ReasoningEffort | None = None,
        normalize: bool = True,
    ) -> Generator[str | Speech | Reply, None, None]:
        stream = self._omni.chat_stream(
            messages, voice=voice, sampling=sampling, reasoning_effort=reasoning_effort, normalize=normalize
        )
        try:
            while (event := self._wait(anext(stream, None))) is not None:
                yield event
        finally:
            # Do not wait: the garbage collector may close this generator on any thread, even the loop's.
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(stream.aclose(), self._loop)

    def speak(
        self,
        text: str,
        *,
        voice: str = "default",
        seed: int | None = None,
        ref_audio: bytes | PathLike | None = None,
        ref_text: str | None = None,
        instructions: str | None = None,
        x_vector_only_mode: bool = False,
        normalize: bool = True,
    ) -> Speech:
        return self._wait(
            self._omni.speak(
                text,
                voice=voice,
                seed=seed,
                ref_audio=ref_audio,
                ref_text=ref_text,
                instructions=instructions,
                x_vector_only_mode=x_vector_only_mode,
                normalize=normalize,
            )
        )

    def transcribe(
        self,
        audio: bytes | PathLike,
        *,
        language: str | None = None,
        prompt: str | None = None,
        translate: bool = False,
        timestamps: Timestamps = "none",
        languages: Sequence[str] = (),
    ) -> Transcript:
        return self._wait(
            self._omni.transcribe(
                audio, language=language, prompt=prompt, translate=translate, timestamps=timestamps, languages=languages
            )
        )

    def generate_image(self, prompt: str, **options: Any) -> Picture:
        return self._wait(self._omni.generate_image(prompt, **options))

    def generate_video(self, prompt: str, *, references: References = (), **options: Any) -> Video:
        return self._wait(self._omni.generate_video(prompt, references=references, **options))

    def _wait(self, work: Awaitable[T]) -> T:
        async def result() -> T:
            return await work

        if self._loop.is_closed():
            if asyncio.iscoroutine(work):
                work.close()
            raise EngineError("the pipeline is closed")
        future = asyncio.run_coroutine_threadsafe(result(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C aborts the request too.
