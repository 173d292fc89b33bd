"""What needs no server: the throttle, the outbox, the registry's clock, and the limit that the loader gives."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from omnirt.config.loader import bundled, load_deployment
from omnirt.config.schema import Limits, SessionSettings
from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.requests.admission import AdmissionController
from omnirt.errors import ConfigError, OverloadedError
from omnirt.media.vad import VadModel
from omnirt.server.realtime import throttle
from omnirt.server.realtime.outbox import Outbox
from omnirt.server.realtime.registry import Registry


def test_bundled_deployments_set_their_limit_and_an_overlay_inherits_it(tmp_path):
    def limit(text):
        (tmp_path / "deploy.yaml").write_text(text)
        return load_deployment(tmp_path / "deploy.yaml").duplex_session.max_sessions

    files = bundled("starter").parents[2].rglob("*.yaml")
    assert {file.stem: load_deployment(file).duplex_session.max_sessions for file in files} == {
        "starter": None,
        "qwen3_omni_moe": 8,
        "qwen3_omni_moe_thinker_only": 8,
        "cosyvoice3": None,
        "minicpmo_4_5": 4,
    }
    assert limit("base_config: minicpmo_4_5.yaml\ndtype: float32") == 4
    assert limit("dtype: float32") is limit("duplex_session: {idle_ttl_s: 9}") is None


async def test_flood_is_read_at_four_times_real_time_after_its_first_two_minutes(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    async def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(throttle, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(throttle, "asyncio", SimpleNamespace(sleep=sleep))
    reader, moments = throttle.Throttle(), []
    for _ in range(520):
        await reader.audio(1)
        moments.append(clock.now)
    assert (moments[119], moments[-1]) == (0, pytest.approx(100))


async def test_audio_taken_back_is_neither_sent_nor_replayed():
    outbox = Outbox(SessionSettings(), numbered=True)
    for response in "aaab":
        outbox.send("response.output_audio.delta", response_id=response)
    assert json.loads(await outbox.next())["server_event_seq"] == 1
    assert outbox.drop_sound("a") == 2 and outbox.reattach(0) is None
    assert [(event["response_id"], event["server_event_seq"]) for event in map(json.loads, outbox.rest())] == [("b", 2)]


def test_journal_of_an_absent_client_is_bounded_and_says_so():
    outbox = Outbox(SessionSettings(resume_replay_max_bytes_per_session=1000), numbered=True)
    outbox.detach()
    for _ in range(50):
        outbox.send("noise", padding="x" * 200)
    assert (outbox.reattach(0), outbox.reattach(48), len(outbox.rest())) == ("journal_overflow", None, 2)


async def test_expiry_runs_before_admission_without_waiting_for_the_reaper():
    def session(name):
        call = SimpleNamespace(settings=SimpleNamespace(idle_timeout_s=None))
        return SimpleNamespace(id=name, call=call, idle_s=0, extended=True, close=lambda: closed.append(name))

    admission = AdmissionController(Limits(), 1, {}, None, None, Metrics("any"))
    engine = SimpleNamespace(
        session_settings=SessionSettings(reaper_interval_s=3600),
        info=SimpleNamespace(max_sessions=1),
        admit_session=admission.admit_session,
        release_session=admission.release_session,
    )
    registry, closed = Registry(engine), []
    first = registry.admit(session("first"))
    with pytest.raises(OverloadedError):
        registry.admit(session("second"))
    first.session.idle_s = 301
    registry.admit(session("third"))
    assert closed == ["first"] and registry.usage() == {"limit": 1, "active": 1}
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()


def test_file_that_is_no_vad_model_is_refused_by_name(tmp_path):
    (tmp_path / "vad.onnx").write_text("no")
    with pytest.raises(ConfigError, match=r"vad.onnx is not a Silero VAD model"):
        VadModel(str(tmp_path / "vad.onnx"))
