"""/v1/videos: create, retrieve, list, download and delete jobs, or wait for one video."""

from functools import partial
from typing import Annotated, Any, Literal

from msgspec.structs import asdict
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import validate
from omnirt.errors import InvalidRequestError
from omnirt.server.http.bodies import ignored, json_response
from omnirt.server.routes.video_request import read_video_request
from omnirt.services.storage import io_errors
from omnirt.services.videos.record import Job
from omnirt.services.videos.service import VideoService, no_such_video
from omnirt.services.videos.store import ID

VIDEOS, SYNC = "/v1/videos", "/v1/videos/sync"
MP4 = "video/mp4"


class _Page(BaseModel):
    after: Annotated[str, Field(pattern=f"^{ID.pattern}$")] | None = None
    limit: Annotated[int, Field(ge=0, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _Deletion(BaseModel):
    keep_completed: bool = False


class _Result(FileResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with io_errors("the video cannot be read"):
            try:
                await super().__call__(scope, receive, send)
            except (RuntimeError, FileNotFoundError):
                if "etag" in self.headers:  # It was found, so this is another fault.
                    raise
                raise no_such_video(scope["path_params"]["video_id"]) from None  # It was deleted just now.


def video_routes(engine: Engine, videos: VideoService) -> list[Route]:
    return [
        Route(VIDEOS, partial(_create, engine, videos), methods=["POST"]),
        Route(VIDEOS, partial(_list, videos), methods=["GET"]),
        Route(SYNC, partial(_make, engine, videos), methods=["POST"]),
        Route(VIDEOS + "/{video_id}", partial(_retrieve, videos), methods=["GET"]),
        Route(VIDEOS + "/{video_id}", partial(_delete, videos), methods=["DELETE"]),
        Route(VIDEOS + "/{video_id}/content", partial(_content, videos), methods=["GET"]),
    ]


async def _create(engine: Engine, videos: VideoService, request: Request) -> Response:
    async with videos.reserve() as place:
        asked = await read_video_request(engine, request, place)
        with asked.as_spelt():
            job = await videos.submit(place, asked.brief, asked.seed)
    return json_response(_shown(job), ignored(asked.ignored))


async def _make(engine: Engine, videos: VideoService, request: Request) -> Response:
    async with videos.reserve() as place:
        asked = await read_video_request(engine, request, place)
        with asked.as_spelt():
            video = await videos.make(place, asked.brief, asked.seed)
    return Response(video.mp4, headers=ignored(asked.ignored) | {"X-Omnirt-Seed": str(video.seed)}, media_type=MP4)


async def _retrieve(videos: VideoService, request: Request) -> Response:
    return json_response(_shown(await videos.find(request.path_params["video_id"])))


async def _list(videos: VideoService, request: Request) -> Response:
    page = validate(_Page, {name: value for name, value in request.query_params.items() if value})
    jobs = await videos.listing(page.after, page.order == "desc", page.limit + 1)
    data = [_shown(job) for job in jobs[: page.limit]]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return json_response({"object": "list", "data": data, **ends, "has_more": len(jobs) > page.limit})


async def _content(videos: VideoService, request: Request) -> Response:
    if request.query_params.get("variant", "video") != "video":
        raise InvalidRequestError("only the video is kept", "variant", "unsupported")
    path = await videos.content(id := request.path_params["video_id"])
    return _Result(path, media_type=MP4, filename=f"{id}.mp4", content_disposition_type="inline")


async def _delete(videos: VideoService, request: Request) -> Response:
    keep_completed = validate(_Deletion, dict(request.query_params)).keep_completed
    deleted = await videos.delete(id := request.path_params["video_id"], keep_completed)
    return json_response({"id": id, "object": "video.deleted", "deleted": deleted})


def _shown(job: Job) -> dict[str, Any]:
    return {"object": "video"} | {key: value for key, value in asdict(job).items() if key not in ("version", "request")}
