"""Builds the engine and its services, and starts and closes them together."""

import asyncio
from pathlib import Path

from omnirt import scratch
from omnirt.config.schema import INIT_TIMEOUT_S, Deployment
from omnirt.device.platform import Platform
from omnirt.engine.engine import Engine
from omnirt.engine.outputs import to_transcript
from omnirt.engine.requests.chat_utils import MediaLoader
from omnirt.engine.workers.process import WorkerProcesses
from omnirt.media.fetch import UrlPolicy
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.protocol.inputs import TranscriptionParams
from omnirt.services.diffusion import DiffusionService
from omnirt.services.videos.service import VideoService
from omnirt.services.voices.library import VoiceLibrary


class Runtime:
    """Everything that the server or `AsyncOmni` runs on.

    The constructor only reads configs and plans memory. Call `download`, then `start`, and at the end `aclose`.
    """

    def __init__(
        self,
        sources: ModelSources,
        deployment: Deployment,
        platform: Platform,
        *,
        policy: UrlPolicy,
        name: str | None = None,
        data_dir: Path | None = None,
        init_timeout_s: float = INIT_TIMEOUT_S,
        prespawned: WorkerProcesses | None = None,
    ) -> None:
        scratch.sweep()
        pipeline, limits = build_pipeline(sources), deployment.limits
        media = MediaLoader(pipeline, limits, policy)
        self.voices = VoiceLibrary(
            pipeline, media.decoder, self._transcribe_reference, limits, policy, data_dir, sources.voice
        )
        self.engine = engine = Engine(
            pipeline, sources, deployment, platform, media, self.voices, name, init_timeout_s, prespawned
        )
        self.diffusion = DiffusionService(engine, deployment, init_timeout_s)
        self.videos = VideoService(self.diffusion, engine, policy, data_dir)

    def download(self) -> None:
        """Fetch the weights. This blocks."""
        self.engine.download()

    async def start(self) -> None:
        """Load and warm up every stage. If that fails or is cancelled, the runtime closes itself."""
        voice_scan = asyncio.create_task(asyncio.to_thread(self.voices.log_status))  # It reads every stored voice.
        try:
            await self.engine.start()
            await voice_scan
        except BaseException:
            voice_scan.cancel()
            await self.aclose()
            raise

    async def aclose(self) -> None:
        await self.videos.aclose()
        await self.engine.aclose()

    async def _transcribe_reference(self, recording: bytes) -> str:
        events = self.engine.transcribe(recording, TranscriptionParams(), {"seed": 0}, already_admitted=True)
        return to_transcript([event async for event in events]).text
