"""/v1/videos: create, retrieve, list, download and delete jobs, or wait for one video."""

from typing import Annotated, Any, Literal

from msgspec.structs import asdict
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.types import Receive, Scope, Send

from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import validate
from omnirt.errors import InvalidRequestError
from omnirt.server.http.responses import ignored_header, json_response
from omnirt.server.routes.video_request import read_video_request
from omnirt.services.storage import io_errors
from omnirt.services.videos.job import VideoJob
from omnirt.services.videos.service import VideoService, video_not_found_error
from omnirt.services.videos.store import JOB_ID

VIDEOS, VIDEOS_SYNC = "/v1/videos", "/v1/videos/sync"
MP4 = "video/mp4"


class _ListQuery(BaseModel):
    after: Annotated[str, Field(pattern=f"^{JOB_ID.pattern}$")] | None = None
    limit: Annotated[int, Field(ge=0, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _DeleteQuery(BaseModel):
    keep_completed: bool = False


class _VideoFile(FileResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with io_errors("the video cannot be read"):
            try:
                await super().__call__(scope, receive, send)
            except (RuntimeError, FileNotFoundError):
                if "etag" in self.headers:  # The file was found, so this is another fault.
                    raise
                raise video_not_found_error(scope["path_params"]["video_id"]) from None  # It was deleted just now.


class VideoHandlers:
    def __init__(self, engine: Engine, videos: VideoService) -> None:
        self._engine, self._videos = engine, videos

    async def create(self, request: Request) -> Response:
        async with self._videos.reserve() as reservation:
            body = await read_video_request(self._engine, request, reservation)
            with body.client_field_names():
                job = await self._videos.submit(reservation, body.params, body.seed)
        return json_response(_to_json(job), ignored_header(body.ignored))

    async def generate(self, request: Request) -> Response:
        async with self._videos.reserve() as reservation:
            body = await read_video_request(self._engine, request, reservation)
            with body.client_field_names():
                video = await self._videos.generate(reservation, body.params, body.seed)
        headers = ignored_header(body.ignored) | {"X-Omnirt-Seed": str(video.seed)}
        return Response(video.mp4, headers=headers, media_type=MP4)

    async def retrieve(self, request: Request) -> Response:
        return json_response(_to_json(await self._videos.find(request.path_params["video_id"])))

    async def list(self, request: Request) -> Response:
        query = validate(_ListQuery, {name: value for name, value in request.query_params.items() if value})
        jobs = await self._videos.listing(query.after, query.order == "desc", query.limit + 1)
        data = [_to_json(job) for job in jobs[: query.limit]]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return json_response({"object": "list", "data": data, **ends, "has_more": len(jobs) > query.limit})

    async def download(self, request: Request) -> Response:
        if request.query_params.get("variant", "video") != "video":
            raise InvalidRequestError("only the video is kept", "variant", "unsupported")
        video_id = request.path_params["video_id"]
        path = await self._videos.content(video_id)
        return _VideoFile(path, media_type=MP4, filename=f"{video_id}.mp4", content_disposition_type="inline")

    async def delete(self, request: Request) -> Response:
        video_id, query = request.path_params["video_id"], validate(_DeleteQuery, dict(request.query_params))
        deleted = await self._videos.delete(video_id, query.keep_completed)
        return json_response({"id": video_id, "object": "video.deleted", "deleted": deleted})


def _to_json(job: VideoJob) -> dict[str, Any]:
    return {"object": "video"} | {key: value for key, value in asdict(job).items() if key not in ("version", "request")}
