"""The OpenAPI document, and Schemathesis over it."""

from collections import Counter
from random import Random
from unittest.mock import MagicMock

import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance
from starlette.routing import Route, Router

from omnirt.config.schema import Deployment
from omnirt.server import app
from omnirt.server.options import ServerOptions
from omnirt.server.status import Lifecycle
from tests.support.fuzzing import SCALE, SEED, contains_url
from tests.support.server import wav

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
GOOD = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "/v1/audio/speech": {"input": "Hi"},
    **{f"/v1/audio/{task}": {"file": wav(bytes(3200))} for task in ("transcriptions", "translations")},
}


@pytest.fixture(scope="module")
def document(cascade):
    return cascade.http.get("/openapi.json").json()


def test_document_is_valid_and_has_every_http_route(document, monkeypatch):
    monkeypatch.setattr(app, "Router", router := MagicMock(wraps=Router))
    deployment = Deployment()
    engine = MagicMock(limits=deployment.limits, session_settings=deployment.duplex_session)
    app.create_app(MagicMock(engine=engine), ServerOptions(), Lifecycle())
    routes = [route for route in router.call_args.args[0] if isinstance(route, Route)]
    served = {(route.path_format, method.lower()) for route in routes for method in route.methods - {"HEAD"}}
    assert served == {(path, method) for path, methods in document["paths"].items() for method in methods}
    schemathesis.openapi.from_dict(document).validate()


@pytest.mark.parametrize(
    ("fields", "valid"),
    [
        ({"stop": "x", "voice": {"id": "alloy"}}, True),
        ({"stop": ["x"], "voice": "alloy", "temperature": None}, True),
        ({"temperature": -1}, False),
        ({"presence_penalty": 3}, False),
        ({"max_tokens": 0}, False),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, False),
    ],
)
def test_document_and_route_agree_on_a_body(cascade, document, fields, valid):
    body = GOOD["/v1/chat/completions"] | {"max_tokens": 1} | fields
    content = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]
    assert jsonschema.Draft202012Validator(document | content["application/json"]["schema"]).is_valid(body) == valid
    assert cascade.http.post("/v1/chat/completions", json=body).status_code == (200 if valid else 400)


def shortened(body, path, random):
    """Keep the answer short. Some field of a random body is nearly always refused, so most keep only a few."""
    if random.random() < 0.7:
        body = GOOD[path] | {name: body[name] for name in random.sample(sorted(body), min(len(body), 2))}
    if isinstance(stages := body.get("sampling_params_list"), list):
        body["sampling_params_list"] = [each | {"max_tokens": 2} if isinstance(each, dict) else each for each in stages]
    if isinstance(body.get("input"), str):
        body["input"] = body["input"][:20]
    return body | {"max_completion_tokens": 2} if "messages" in body else body


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_schemathesis_finds_no_server_error(cascade, document, mode):
    random, statuses, wanted = Random(SEED), Counter(), 200 if mode.is_positive else 400
    for operation in (found.ok() for found in schemathesis.openapi.from_dict(document).get_all_operations()):
        if mode.is_negative and not operation.body:
            continue

        @settings(
            max_examples=8 * SCALE,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def call(case):
            assume(not contains_url(case.body))
            if isinstance(case.body, dict) and case.path in GOOD:
                case.body = shortened(case.body, case.path, random)
            response = case.call_and_validate(cascade.url, checks=CHECKS, timeout=100)
            assert b"server_error" not in response.content or case.method == "GET"
            statuses[case.path, response.status_code] += 1

        for more in range(8):  # Until some example has got as far as it should.
            seed(SEED + more)(call)()
            if operation.path not in GOOD or statuses[operation.path, wanted]:
                break
    print(statuses)
    assert all(statuses[path, wanted] for path in GOOD)
    assert "Traceback" not in cascade.log
