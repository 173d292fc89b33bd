"""The playground's tab for videos and images, in Chromium."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support.diffusion.video_client import QUICK, SLOW
from tests.support.media_files import clip
from tests.support.server import Server, wait_until

expect.set_options(timeout=120_000)

LONG_SEED = "1234567890123456789"
LIST = re.compile(r"/v1/videos\?")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        yield browser


@pytest.fixture
def h3(h3):
    """With no jobs before or after."""

    def clear():
        while listed := jobs(h3):
            for job in listed:
                h3.http.delete(f"/v1/videos/{job['id']}")

    clear()
    yield h3
    clear()


def jobs(server):
    return server.http.get("/v1/videos").json()["data"]


def send(server, **fields):
    return server.http.post("/v1/videos", json=QUICK | fields).raise_for_status().json()["id"]


def wait_for_jobs(server):
    wait_until(lambda: all(job["completed_at"] for job in jobs(server)), "the jobs")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def hold(page, url):
    """The requests for `url`, which wait until the test lets them go."""
    held = []
    page.route(url, lambda route: held.append(route))
    return lambda: wait_until(lambda: page.wait_for_timeout(20) or held, "a request").pop(0)


@contextmanager
def visit(browser, server, prepare=lambda page: None, **options):
    errors = []
    with browser.new_context(**options) as context:
        context.set_default_timeout(120_000)
        prepare(page := context.new_page())
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(server.url)
        yield page
    assert [error for error in errors if not re.search("status of (40[01]|503)", error)] == []


def generate(page, **fields):
    for label, value in ({"Prompt": "A fox", "Size": "64x32", "Steps": "2", "Seed": "5"} | fields).items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_role("button", name="Generate").click()


def test_video_shows_its_progress_outlasts_a_reload_and_is_cancelled(browser, h3):
    with visit(browser, h3) as page:
        expect(page.get_by_role("tab", selected=True)).to_have_text("Video")
        expect(page.get_by_role("tab", name="Conversation")).to_be_disabled()
        generate(page, Seconds="2")
        expect(page.get_by_role("alert")).to_contain_text("Seconds: MiniMax-H3 generates from 4 to 15 s")
        generate(page, Seconds="15", Steps="201")
        expect(page.get_by_role("alert")).to_have_text("Steps: it should be less than or equal to 200.")
        expect(page.get_by_label("Steps")).to_be_focused()
        generate(page, Seconds="15", Size="128x64", Steps="200")
        expect(page.get_by_role("status").filter(has_text="Making the video")).to_be_visible()
        page.reload()
        expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile("[1-9]"))
        expect(page.get_by_label("Prompt")).to_have_value("A fox")
        expect(page.get_by_label("Size")).to_have_value("128x64")
        [job] = jobs(h3)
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
        expect(page.get_by_role("alert")).to_contain_text("Reference 2 (notes.txt): ")
        page.reload()
        page.get_by_role("button", name="Remove notes.txt").click()
        expect(page.locator("#references span")).to_have_text(["dance.mp4"])
        generate(page, Seed=LONG_SEED)
        expect(page.locator("figcaption")).to_contain_text(f"64x32 · 4.5 s · seed {LONG_SEED}")
        played = page.locator("video").evaluate("""async (video) => {
          await video.play();
          video.currentTime = 4.2;
          await new Promise((resolve) => (video.onended = resolve));
          const heard = video.webkitAudioDecodedByteCount > 0;
          return [video.videoWidth, video.videoHeight, video.duration.toFixed(2), heard];
        }""")
        assert played == [64, 32, "4.46", True]


def test_images_are_frames_or_references_as_the_form_says(browser, h3, h3_data, tmp_path):
    def stored(count):
        generate(page)
        expect(page.locator("#job-list li")).to_have_count(count)
        request = json.loads((h3_data / "videos" / jobs(h3)[0]["id"] / "job.json").read_text())["request"]
        return [request["parameters"].get(name) for name in ("task", "frame_indices")], len(request["references"])

    Image.new("RGB", (320, 256), "red").save(red := tmp_path / "red.png")
    send(h3, **SLOW)  # The others wait behind it, and so keep their requests.
    with visit(browser, h3) as page:
        page.locator("#reference-files").set_input_files(red)
        page.get_by_label("Use as").select_option("Last frame")
        wait_until(lambda: page.evaluate('Object.values(sessionStorage).some(text => /"id":/.test(text))'), "its copy")
        page.reload()
        assert stored(2) == (["fl2va", [-1]], 1)
        page.get_by_label("Use as").select_option("references")
        assert stored(3) == (["ref2va", None], 1)
        page.get_by_label("Use as").select_option("First frame")
        page.locator("#reference-files").set_input_files([red, red])
        expect(page.get_by_label("Use as")).to_be_hidden()
        assert stored(4) == ([None, None], 3)


def test_cancel_while_sending_ends_the_job_that_the_server_has_made(browser, h3):
    with visit(browser, h3) as page:
        sent = hold(page, "**/v1/videos")
        generate(page, Seconds="15", Size="128x64", Steps="200")
        answer = (route := sent()).fetch()
        assert len(jobs(h3)) == 1
        button(page.locator("#working"), "Cancel").click()
        route.fulfill(response=answer)
        expect(button(page, "Generate")).to_be_enabled()
        assert jobs(h3) == []


def test_cancel_never_deletes_a_finished_video(browser, h3):
    send(h3, **SLOW)
    with visit(browser, h3) as page:
        download = hold(page, "**/content")
        generate(page)
        expect(button(page.locator("#jobs"), "Cancel")).to_have_count(2)
        listing = hold(page, LIST)
        behind = listing()
        h3.http.delete(f"/v1/videos/{jobs(h3)[1]['id']}")
        wait_for_jobs(h3)
        with page.expect_response(lambda response: response.request.method == "DELETE"):
            button(page, "Cancel").first.click()
        behind.continue_()
        page.unroute(LIST)
        expect(page.get_by_role("alert")).to_contain_text("already finished")
        loading = download()
        expect(button(page, "Cancel")).to_have_count(0)
        loading.continue_()
        expect(page.locator("video")).to_have_js_property("videoWidth", 64)
        assert [job["status"] for job in jobs(h3)] == ["completed"]


def test_new_tab_lists_the_servers_jobs_and_asks_before_it_destroys_one(browser, h3, h3_data):
    markup = "<b>A hare</b> " + "long" * 100
    lost = send(h3, prompt="A vole")
    send(h3, prompt=markup)
    wait_for_jobs(h3)
    (h3_data / "videos" / lost / "job.json").write_text("")
    send(h3, **SLOW | {"prompt": "An owl"})
    with visit(browser, h3, viewport={"width": 320, "height": 600}) as page:
        rows = page.locator("#job-list li")
        expect(rows.locator("summary")).to_have_text(["An owl", markup, "Its prompt is lost."])
        expect(rows.locator(".state")).to_contain_text(["Making the video", "Kept until", "damaged"])
        assert page.locator("#studio").evaluate("studio => studio.scrollWidth") == 320
        for row, name in enumerate(("Cancel", "Delete")):
            button(rows.nth(row), name).click()  # Playwright answers no.
        button(rows, "Play").click()
        expect(page.locator("video")).to_have_js_property("videoWidth", 64)
        page.once("dialog", lambda dialog: dialog.accept())
        button(rows.last, "Delete").click()
        expect(rows).to_have_count(2)
        assert [job["prompt"] for job in jobs(h3)] == ["An owl", markup]


@pytest.mark.slow
def test_older_jobs_and_interrupted_ones_are_shown(browser, h3):
    def interrupted(route):
        page = route.fetch().json()
        for job in page["data"]:
            job["attempts"] += 1
        route.fulfill(json=page)

    send(h3, **SLOW | {"prompt": "The oldest"})
    for _ in range(20):
        send(h3)
    with visit(browser, h3, lambda page: page.route(LIST, interrupted)) as page:
        states = page.locator("#job-list .state")
        expect(states).to_have_text(["Interrupted. Waiting to start again…"] * 20)
        button(page, "Show older").click()
        expect(states.nth(20)).to_contain_text("Making the video again (attempt 2)")
        expect(button(page, "Show older")).to_be_hidden()
        page.unroute_all(behavior="ignoreErrors")


def test_page_follows_its_server_through_a_load_a_key_and_another_model(browser, h3, flux):
    """One address stands for each in turn."""

    def answer(route):
        if server == "loading":
            route.fulfill(status=503, json={"error": {"message": "the server is loading its models"}})
        elif server == "chat":
            route.fulfill(json={"data": [{"id": "a chat model", "tasks": ["chat"]}], "voices": []})
        elif server is h3 and route.request.headers.get("authorization") != "Bearer secret":
            route.fulfill(status=401)
        else:
            route.fulfill(response=route.fetch(url=route.request.url.replace(h3.url, server.url)))

    server = "loading"
    with visit(browser, h3, lambda page: page.route("**/v1/**", answer)) as page:
        expect(page.locator("#outage")).to_contain_text("The server is loading its models")
        server = h3
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.press("Escape")
        expect(button(page, "Enter the key")).to_be_visible()
        expect(page.get_by_role("main")).to_have_count(0)
        button(page, "Enter the key").click()
        page.get_by_label("API key").fill("secret")
        page.get_by_label("API key").press("Enter")
        page.get_by_label("Seconds").fill("4")
        page.get_by_label("Prompt").fill("A draft")
        server = flux
        expect(page.get_by_role("tab", selected=True)).to_have_text("Pictures")
        expect(button(page, "Add references")).to_be_hidden()
        expect(page.get_by_label("Prompt")).to_have_value("A draft")
        assert "secret" not in str(page.context.storage_state(indexed_db=True))
        drawn = hold(page, "**/generations")
        generate(page)
        route = drawn()
        assert "seconds" not in route.request.post_data_json
        route.fulfill(status=503)
        server = "chat"
        expect(page.get_by_label("Message")).to_be_visible()
        expect(page.get_by_role("tab")).to_have_count(0)
        page.unroute_all(behavior="ignoreErrors")


def test_images_outlast_a_later_one_and_the_tab(browser, flux):
    with visit(browser, flux) as page:
        expect(page.get_by_role("tab", selected=True)).to_have_text("Pictures")
        expect(page.get_by_role("button", name="Add references")).to_be_hidden()
        generate(page, Seed=LONG_SEED)
        expect(page.get_by_alt_text("The generated picture")).to_have_js_property("naturalWidth", 64)
        generate(page, Prompt="A hare", Size="32x32")
        expect(page.get_by_alt_text("The generated picture")).to_have_js_property("naturalWidth", 32)
        (later := page.context.new_page()).goto(flux.url)
        expect(later.locator("summary")).to_have_text(["A hare", "A fox"])
        button(later, "Show").last.click()
        expect(later.get_by_alt_text("The generated picture")).to_have_js_property("naturalWidth", 64)
        expect(later.locator("figcaption")).to_contain_text(f"seed {LONG_SEED}")
        later.once("dialog", lambda dialog: dialog.accept())
        button(later, "Delete").last.click()
        expect(later.locator("#result")).to_be_hidden()
        page.reload()
        expect(page.locator("summary")).to_have_text(["A hare"])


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
