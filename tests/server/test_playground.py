"""The page in Chromium, against real servers, with a WAV file as the microphone."""

import base64
import io
import json
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from websockets.sync.client import connect

from tests.support.paths import ROOT
from tests.support.server import LINDA, SMOLVLM, Server, wait_until, wav, words

KEY = "not a/subprotocol+?>>"
INSECURE_HOST = "playground.test"
QUESTION = "What is the capital of France?"
STORY = "Tell me a long story about the sea."
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

# Seeds each session, and keeps its events and socket where a test can reach them.
WIRETAP = """
window.sent = [];
window.received = [];
window.WebSocket = class extends WebSocket {
  constructor(...given) {
    super(...given);
    window.socket = this;
    this.addEventListener("message", (message) => {
      received.push(JSON.parse(message.data));
      if (received.at(-1).type !== "session.created") return;
      const session = { type: "realtime", temperature: 0, seed: 1, max_output_tokens: 24 };
      this.send(JSON.stringify({ type: "session.update", session }));
    });
  }
  send(data) {
    sent.push(JSON.parse(data));
    super.send(data);
  }
};
"""

# Records every sample that goes to the loudspeaker. Time stands still there except during `play`, so what is heard
# does not depend on how fast the machine makes it.
RECORDER = """
window.recorded = [];
const source = `registerProcessor("recorder", class extends AudioWorkletProcessor {
  process([[samples]]) { this.port.postMessage(samples ?? new Float32Array(128)); return true; }
});`;
const { addModule } = Worklet.prototype, { resume } = AudioContext.prototype, { connect } = AudioNode.prototype;
Worklet.prototype.addModule = async function (url) {
  await addModule.call(this, URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
  await addModule.call(this, url);
};
AudioNode.prototype.connect = function (target) {
  if (this instanceof AudioWorkletNode && !this.numberOfInputs) {
    const recorder = new AudioWorkletNode(this.context, "recorder", { numberOfOutputs: 0 });
    connect.call(this, recorder);
    this.context.resume = () => {};
    this.context.suspend();
    let wanted = Infinity, done;
    recorder.port.onmessage = ({ data }) => {
      recorded.push(...data);
      if (recorded.length < wanted) return;
      wanted = Infinity;
      this.context.suspend().then(done);
    };
    window.play = (samples) => new Promise((resolve) => {
      [wanted, done] = [recorded.length + samples, resolve];
      resume.call(this.context);
    });
  }
  return connect.call(this, target);
};
"""

expect.set_options(timeout=120_000)


class Tab:
    def __init__(self, context, url):
        self.url = url
        self.page = context.new_page()
        self.errors, self.requests = [], []
        self.page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("websocket", lambda socket: self.requests.append(socket.url))
        context.on("request", lambda request: self.requests.append(request.url))
        self.page.goto(url)
        self.status, self.notice = self.page.locator("#status"), self.page.locator("#notice")
        self.turns, self.replies = self.page.locator(".user"), self.page.locator(".assistant")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def type(self, text):
        self.page.get_by_label("Message").fill(text)
        self.page.get_by_label("Message").press("Enter")

    def events(self, kind, log="received"):
        return self.page.evaluate(f"kind => {log}.filter(event => event.type === kind)", kind)

    def wait_for(self, kind, count=1):
        return wait_until(lambda: self.events(kind)[count - 1 :], kind)[0]

    def reply(self, count=1):
        """The text of a reply, once all of it has arrived."""
        self.wait_for("response.done", count)
        return self.replies.nth(count - 1).locator(".words").text_content()

    def audio(self):
        pcm = b"".join(base64.b64decode(event["delta"]) for event in self.events("response.output_audio.delta"))
        return np.frombuffer(pcm, "<i2")

    def play(self, samples):
        """Lets time pass at the loudspeaker, and gives all that it has played since its first sound."""
        self.page.evaluate("samples => play(samples)", samples)
        recorded = self.page.evaluate("JSON.stringify(recorded.map(sample => sample * 32768))")
        return np.trim_zeros(np.array(json.loads(recorded)), "f")


def sessions(server):
    return server.http.get("/health").json()["sessions"]


@pytest.fixture(scope="module")
def microphone(tmp_path_factory):
    """Chromium reads this file each time that a page opens the microphone."""
    return tmp_path_factory.mktemp("playground") / "microphone.wav"


@pytest.fixture(scope="module")
def browser(microphone):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone}%noloop",
        f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1",
        "--no-proxy-server",
    ]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens tabs, none of which may log an error or ask anything of another origin."""
    tabs = []

    def visit(url, record=False, permissions=("microphone",), **options):
        context = browser.new_context(permissions=list(permissions), **{"bypass_csp": record, **options})
        context.set_default_timeout(120_000)
        context.add_init_script(WIRETAP + (RECORDER if record else ""))
        tabs.append(Tab(context, url))
        return tabs[-1]

    yield visit
    for tab in tabs:
        tab.page.context.close()
    for tab in tabs:
        # The page watches its server, and a test's own server stops before the tab closes.
        assert [error for error in tab.errors if not re.search("ERR_CONNECTION_|status of 503", error)] == []
        hosts = {urlsplit(url).netloc for url in tab.requests if not url.startswith(("data:", "blob:"))}
        assert hosts == {urlsplit(tab.url).netloc}


@pytest.fixture(scope="module")
def question(cascade, microphone):
    microphone.write_bytes(wav(bytes(24000) + cascade.say(QUESTION, response_format="pcm") + bytes(48000)))


def test_spoken_turn_shows_both_transcripts_and_where_its_time_went(cascade, visit, question):
    tab = visit(cascade.url)
    tab.button("Talk").click()
    expect(tab.turns.first).to_contain_text("France")
    expect(tab.replies.last.locator(".timings")).to_contain_text("to first sound")
    response = tab.events("response.done")[-1]["response"]
    said = response["output"][0]["content"][0]["transcript"]
    assert words(tab.replies.last.locator(".words").text_content()) == words(said) != []

    stages = tab.replies.last.locator(".timings li").all_text_contents()
    for text, label, timing in zip(stages, ["Hearing", "Thinking", "Speaking"], response["timings"], strict=True):
        shown, unit = re.fullmatch(rf"{label} ([\d.]+) (m?s)", text).groups()
        assert float(shown) * (1000 if unit == "s" else 1) == pytest.approx(timing["ms"], abs=5.1)
    assert not tab.events("error")


@pytest.mark.slow
def test_turn_that_gets_no_transcript_does_not_wait_for_one(omni, visit, question):
    tab = visit(omni.url)
    tab.button("Talk").click()
    tab.wait_for("response.output_audio.delta")
    expect(tab.turns.first).to_contain_text("hears this as sound")
    tab.page.keyboard.press("Escape")
    expect(tab.replies.last.locator(".timings")).to_contain_text("Speaking")
    assert not tab.events("error")


def test_reply_is_played_sample_for_sample_without_gaps(cascade, visit):
    tab = visit(cascade.url, record=True)
    tab.type(QUESTION)
    assert "Paris" in tab.reply()
    assert len(tab.events("response.output_audio.delta")) > 1
    sent = tab.audio()
    assert np.array_equal(np.trim_zeros(tab.play(len(sent) + 2400)), np.trim_zeros(sent))
    expect(tab.replies).to_contain_text("no gaps")
    expect(tab.status).to_have_text("Connected")


@pytest.mark.parametrize("way", ["button", "typing", "speech"])
def test_interruption_silences_the_reply_and_reports_what_was_played(cascade, visit, question, way):
    tab = visit(cascade.url, record=True)
    tab.type(STORY)
    whole, sent = tab.reply(), tab.audio()
    tab.play(12000)
    tab.page.get_by_label("Voice").select_option("")  # So that the next reply makes no sound.
    if way == "typing":
        tab.type(QUESTION)
    else:
        tab.button("Stop" if way == "button" else "Talk").click()
    kept = tab.wait_for("conversation.item.retrieved")["item"]["content"][0]["transcript"]

    assert len(kept) < len(whole)
    expect(tab.replies.first).to_contain_text("Interrupted")
    assert tab.replies.first.locator(".heard").text_content() == kept.strip()
    played = len(np.trim_zeros(tab.play(6000))) + np.flatnonzero(sent)[0]
    [cut] = tab.events("conversation.item.truncate", "sent")
    assert played < len(sent) and cut["audio_end_ms"] == pytest.approx(played / 24, abs=50)
    assert not tab.events("error")


def test_escape_cancels_a_reply_that_is_still_being_made(cascade, visit):
    tab = visit(cascade.url)
    # Pressed from within the page, so that the reply cannot finish first.
    tab.page.evaluate("""new MutationObserver((_, observer) => {
      if (!document.querySelector(".assistant")) return;
      observer.disconnect();
      document.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape" }));
    }).observe(document.getElementById("transcript"), { childList: true })""")
    tab.type(STORY)
    assert tab.reply() == "" and len(tab.events("response.cancel", "sent")) == 1
    expect(tab.replies).to_contain_text("Interrupted")
    expect(tab.status).to_have_text("Connected")
    expect(tab.notice).to_be_hidden()


def test_markup_from_the_user_and_the_model_stays_text(cascade, visit):
    tab = visit(cascade.url, bypass_csp=True)
    tab.page.get_by_label("Voice").select_option("")
    tab.type(MARKUP)
    tab.reply()
    tab.type("Write an HTML page with a heading. Start with <html>.")
    assert re.search(r"<\w+", tab.reply(2))
    expect(tab.turns.first.locator(".words")).to_have_text(MARKUP)
    assert tab.page.locator(".words *").count() == 0
    expect(tab.replies.last).to_contain_text("to first word")
    assert not tab.events("response.output_audio.delta")


def test_voice_is_chosen_from_the_servers_list(cascade, visit):
    tab = visit(cascade.url)
    voices = cascade.http.get("/v1/audio/voices").json()["voices"]
    select = tab.page.get_by_label("Voice")
    expect(select).to_have_value(voices[0])
    assert sorted(select.locator("optgroup option").all_text_contents()) == sorted(voices)
    select.select_option(LINDA)
    tab.type(QUESTION)
    assert tab.wait_for("response.done")["response"]["status"] == "completed"
    assert tab.events("session.updated")[-1]["session"]["audio"]["output"]["voice"] == LINDA
    expect(tab.button("Add a picture")).to_be_disabled()
    expect(tab.page.locator("#limits")).to_contain_text("vision model")


def test_reload_keeps_the_voice_the_draft_and_what_was_said(cascade, visit):
    tab = visit(cascade.url, viewport={"width": 320, "height": 600})
    message, voice = tab.page.get_by_label("Message"), tab.page.get_by_label("Voice")
    voice.select_option("")
    message.fill("Half a thought")
    assert message.bounding_box()["width"] > 260
    tab.button(QUESTION).click()
    reply = tab.reply()
    voice.select_option(LINDA)
    tab.page.reload()
    expect(voice).to_have_value(LINDA)
    expect(message).to_have_value("Half a thought")
    expect(tab.page.locator(".words")).to_have_text([QUESTION, reply])
    expect(tab.page.locator(".divider")).to_contain_text("starts afresh")

    later = Tab(tab.page.context, cascade.url)
    expect(later.page.get_by_label("Voice")).to_have_value(LINDA)
    assert later.page.evaluate("Object.values(localStorage)") == [f'"{LINDA}"'] and not later.turns.count()


def test_refused_message_is_explained_in_the_pages_words(cascade, visit):
    tab = visit(cascade.url)
    tab.type("word " * 20_000)
    expect(tab.page.locator("#notice:visible, .failed")).to_contain_text("Message: ")


def test_no_session_is_held_unasked_and_a_busy_server_keeps_the_draft(cascade, visit):
    tab = visit(cascade.url)
    expect(tab.page.get_by_label("Voice")).to_be_enabled()
    assert not any(url.startswith("ws") for url in tab.requests)
    wait_until(lambda: not sessions(cascade)["active"], "earlier sessions to end")
    with ExitStack() as others:
        for _ in range(sessions(cascade)["limit"]):
            others.enter_context(connect(f"ws{cascade.url.removeprefix('http')}/v1/realtime", proxy=None)).recv()
        tab.type(QUESTION)
        expect(tab.notice).to_contain_text("Someone else is using this server")
    wait_until(lambda: not sessions(cascade)["active"], "the other sessions to end")
    tab.button("Send").click()
    expect(tab.turns).to_contain_text(QUESTION)
    expect(tab.notice).to_be_hidden()
    tab.button("End session").click()
    wait_until(lambda: not sessions(cascade)["active"], "the page's session to end")


def test_denied_microphone_and_lost_connection_are_explained_and_typing_goes_on(cascade, visit):
    tab = visit(cascade.url, permissions=[], viewport={"width": 320, "height": 600})
    tab.button("Talk").click()
    expect(tab.notice).to_contain_text("The microphone is blocked")
    expect(tab.status).to_have_text("Not connected")
    tab.type("Hello.")
    tab.wait_for("response.created")
    tab.page.evaluate("socket.close()")
    expect(tab.notice).to_contain_text("The connection was lost")
    tab.type(QUESTION)
    expect(tab.replies.nth(1)).to_contain_text("Paris")
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 320


def test_plain_http_from_another_host_has_no_microphone_but_plays_replies(cascade, visit):
    tab = visit(f"http://{INSECURE_HOST}:{urlsplit(cascade.url).port}", permissions=[])
    expect(tab.button("Talk")).to_be_disabled()
    expect(tab.page.locator("#limits")).to_contain_text("https or localhost")
    tab.type("Say hello.")
    expect(tab.replies).to_contain_text(re.compile(r"played [\d.]+ s"))


@pytest.mark.slow
def test_key_is_asked_for_and_missing_stages_are_named(visit, tiny_model):
    with Server(tiny_model, "--drain-timeout", 0, key=KEY) as server:
        tab = visit(server.url)
        for key in ("wrong", KEY):
            expect(tab.page.get_by_text("refused that key")).to_be_visible(visible=key == KEY)
            tab.page.get_by_label("API key").fill(key)
            tab.button("Continue").click()
        expect(tab.page.locator("#limits")).to_contain_text("--tts")
        tab.type("Hi")  # Only a session tells what the model takes.
        expect(tab.page.locator("#limits")).to_contain_text("--asr")
        expect(tab.button("Talk")).to_be_disabled()
        tab.errors = [error for error in tab.errors if "401" not in error]
        assert not any(urlsplit(url).query for url in tab.requests)
        assert tab.page.evaluate("localStorage.length + document.cookie.length") == 0


@pytest.mark.slow
def test_dropped_image_is_seen(visit):
    Image.new("RGB", (4000, 3000), "red").save(buffer := io.BytesIO(), "PNG")
    drop = """([bytes, name]) => {
      const dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File([Uint8Array.from(atob(bytes), (byte) => byte.charCodeAt())], name));
      document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    with Server(SMOLVLM, "--drain-timeout", 0) as server:
        tab = visit(server.url)
        expect(tab.page.locator("#limits")).to_contain_text("--tts")
        tab.page.evaluate(drop, ["AAAA", "notes.txt"])
        expect(tab.notice).to_contain_text("cannot read notes.txt")
        tab.page.evaluate(drop, [base64.b64encode(buffer.getvalue()).decode(), "red.png"])
        expect(tab.page.get_by_alt_text("The picture to send")).to_be_visible()
        tab.type("What colour is this?")
        assert "red" in tab.reply().lower()
        assert tab.page.get_by_alt_text("Your picture").evaluate("picture => picture.naturalWidth") == 1536


def test_microphone_at_any_rate_keeps_its_pitch_and_does_not_alias(cascade, visit):
    tone = """async ([rate, pitch]) => {
      const resampler = new (await import("./playground/resampler.js")).Resampler(rate, 24000), output = [];
      const input = Float32Array.from({ length: rate }, (_, i) => Math.sin(2 * Math.PI * pitch * i / rate));
      for (let i = 0; i < rate; i += 128) resampler.push(input.subarray(i, i + 128), (sample) => output.push(sample));
      return JSON.stringify(output.slice(100, 23900));
    }"""
    page = visit(cascade.url).page
    expected = np.sin(2 * np.pi * 1000 * np.arange(100, 23900) / 24000)
    for rate in (8000, 16000, 24000, 44100, 48000, 96000):
        assert np.abs(json.loads(page.evaluate(tone, [rate, 1000])) - expected).max() < 0.01
    assert np.abs(json.loads(page.evaluate(tone, [44100, 15000]))).max() < 0.01


def test_reply_that_arrives_late_has_its_gap_counted(cascade, visit):
    progress = visit(cascade.url).page.evaluate("""async () => {
      let last;
      const queue = new (await import("./playground/playback-queue.js")).PlaybackQueue((report) => (last = report));
      const pass = (samples) => queue.fill(new Float32Array(samples));
      queue.receive({ type: "begin", clip: 1 });
      for (const wait of [50, 300]) {
        pass(wait);
        queue.receive({ type: "samples", samples: new Float32Array(200) });
      }
      pass(900);
      queue.receive({ type: "finish" });
      pass(128);
      return last;
    }""")
    assert progress == {"clip": 1, "played": 400, "gaps": 1, "silent": 100, "ended": True}


def test_only_the_pages_files_are_served_and_under_a_strict_policy(cascade):
    policy = cascade.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "trusted-types 'none'" in policy and "unsafe" not in policy
    for path in ("missing.js", "__init__.py", "%2e%2e/__init__.py"):
        assert cascade.http.get(f"/playground/{path}").status_code == 404


def test_wheel_holds_the_pages_files(tmp_path):
    # Without setup.py, which only compiles the kernels.
    shutil.copytree(ROOT / "omnirt/server", tmp_path / "omnirt/server")
    for name in ("pyproject.toml", "README.md", "LICENSE", "omnirt/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True)
    files = {file.relative_to(ROOT).as_posix() for file in (ROOT / "omnirt/server/playground/static").iterdir()}
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert files and files <= set(wheel.namelist())
