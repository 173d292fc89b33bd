"""POST /v1/images/generations."""

import asyncio
import base64
import io
import time
from typing import Annotated, Any, Literal, get_args

from PIL import Image
from pydantic import ConfigDict, Field, model_validator
from starlette.requests import Request
from starlette.responses import Response

from omnirt.config.values import Integer, Positive
from omnirt.engine.outputs import Picture, to_picture
from omnirt.errors import InvalidRequestError
from omnirt.server.http.parsing import read_json
from omnirt.server.http.responses import JSON, ignored_header, json_response
from omnirt.server.routes.unknown_fields import check_unknown, flatten_fields, set_once
from omnirt.services.diffusion import DiffusionService, ImageGenerationRequest

ImageFormat = Literal["png", "jpeg", "webp"]
IMAGE_TYPES = [JSON, *(f"image/{name}" for name in get_args(ImageFormat))]


class ImageRequest(ImageGenerationRequest):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    n: Annotated[Positive, Field(le=10)] | None = None
    response_format: Literal["b64_json", "url", "file"] | None = None
    output_format: ImageFormat | None = None
    output_compression: Annotated[Integer, Field(ge=0, le=100)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _flatten_extra_params(cls, body: Any) -> Any:
        """Accept any field inside vLLM-Omni's `extra_params` too."""
        if not isinstance(body, dict) or not isinstance(body.get("extra_params"), dict):
            return body
        fields: dict[str, Any] = {}
        for name, value in flatten_fields(body.items()):
            set_once(fields, name, value)
        return fields

    def check(self) -> list[str]:
        """Reject unsupported fields, and return the names of the ignored ones."""
        if self.response_format == "file" and self.n not in (None, 1):
            raise InvalidRequestError("it is not supported: a file is one image", "n", "unsupported")
        lossless = self.output_compression is not None and self.output_format in (None, "png")
        return ["output_compression"] * lossless + check_unknown(self.model_extra or {}, type(self).model_fields)


async def generate_images(diffusion: DiffusionService, request: Request) -> Response:
    diffusion.check_medium("image")
    body = await read_json(request, ImageRequest)
    headers = ignored_header(body.check())
    validated, seed = await diffusion.validate("image", body.to_params()), diffusion.seed(body.seed)
    suffix, images = body.output_format or "png", []
    for index in range(body.n or 1):
        events = diffusion.generate(validated, seed + index, already_admitted=index > 0)
        images.append(to_picture([item async for item in events], seed + index))
    files = [await asyncio.to_thread(_encode, image, suffix, body.output_compression) for image in images]
    if body.response_format == "file":
        return Response(files[0], headers=headers | {"X-Omnirt-Seed": str(seed)}, media_type=f"image/{suffix}")
    data: list[dict[str, Any]] = [{"seed": image.seed} for image in images]
    for fields, file in zip(data, files, strict=True):
        text = (await asyncio.to_thread(base64.b64encode, file)).decode()
        fields |= {"url": f"data:image/{suffix};base64,{text}"} if body.response_format == "url" else {"b64_json": text}
    size = f"{validated.output_spec.width}x{validated.output_spec.height}"
    return json_response({"created": int(time.time()), "data": data, "output_format": suffix, "size": size}, headers)


def _encode(image: Picture, suffix: ImageFormat, compression: int | None) -> bytes:
    """OpenAI's `output_compression` is a quality: 100, its default, loses least."""
    file = io.BytesIO()
    Image.fromarray(image.pixels).save(file, suffix, quality=100 if compression is None else compression)
    return file.getvalue()
