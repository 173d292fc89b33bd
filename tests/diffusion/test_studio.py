"""The playground's tab for videos and pictures, in Chromium."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.footage import clip
from tests.serving import Server

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        yield browser


@contextmanager
def visit(browser, server):
    errors = []
    with browser.new_page() as page:
        page.set_default_timeout(120_000)
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(server.url)
        yield page
    assert [error for error in errors if not re.search("status of 40[01]", error)] == []


def generate(page, **fields):
    for label, value in ({"Prompt": "A fox", "Size": "64x32", "Steps": "2", "Seed": "5"} | fields).items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Generate").click()


def test_video_shows_its_progress_outlasts_a_reload_and_is_cancelled(browser, h3):
    with visit(browser, h3) as page:
        expect(page.get_by_role("tab", selected=True)).to_have_text("Video")
        expect(page.get_by_role("tab", name="Conversation")).to_be_disabled()
        generate(page, Seconds="2")
        expect(page.get_by_role("alert")).to_contain_text("from 4 to 15 s")
        generate(page, Seconds="15", Size="128x64", Steps="200")
        expect(page.get_by_role("status")).to_contain_text("Making the video")
        page.reload()
        expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile("[1-9]"))
        job = h3.http.get("/v1/videos").json()["data"][0]
        with page.expect_response(lambda response: response.request.method == "DELETE"):
            page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_role("button", name="Generate")).to_be_enabled()
        assert (job["status"], h3.http.get(f"/v1/videos/{job['id']}").status_code) == ("in_progress", 404)


def test_video_from_references_plays_and_seeks(browser, h3, tmp_path):
    (tmp_path / "notes.txt").write_text("no video")
    with visit(browser, h3) as page:
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add references").click()
        chooser.value.set_files([clip(tmp_path / "dance.mp4"), tmp_path / "notes.txt"])
        generate(page, Seconds="4")
        expect(page.get_by_role("alert")).to_contain_text("input_references[1]")
        page.get_by_role("button", name="Remove notes.txt").click()
        generate(page)
        expect(page.locator("figcaption")).to_contain_text("64x32 · 4.5 s · seed 5")
        played = page.locator("video").evaluate("""async (video) => {
          await video.play();
          video.currentTime = 4.2;
          await new Promise((resolve) => (video.onended = resolve));
          const heard = video.webkitAudioDecodedByteCount > 0;
          return [video.videoWidth, video.videoHeight, video.duration.toFixed(2), heard];
        }""")
        assert played == [64, 32, "4.46", True]


def test_image_model_shows_its_picture(browser, flux):
    with visit(browser, flux) as page:
        expect(page.get_by_role("tab", selected=True)).to_have_text("Pictures")
        expect(page.get_by_role("button", name="Add references")).to_be_hidden()
        generate(page)
        expect(page.get_by_alt_text("The generated picture")).to_have_js_property("naturalWidth", 64)


@pytest.mark.slow
def test_server_with_a_key_and_a_chat_model_has_both_tabs(browser, tiny_h3, tiny_model):
    with (
        Server(tiny_h3, "--llm", tiny_model, "--drain-timeout", 0, key="key") as server,
        visit(browser, server) as page,
    ):
        page.get_by_label("API key").fill("key")
        page.get_by_role("button", name="Continue").click()
        generate(page)
        expect(page.locator("video")).to_have_js_property("videoWidth", 64)
        page.get_by_role("tab", name="Conversation").click()
        page.get_by_label("Message").fill("Hi")
        page.get_by_label("Message").press("Enter")
        expect(page.locator(".assistant .words")).not_to_be_empty()
