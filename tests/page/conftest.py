"""TIEPOINT_TEST_PICTURES names a folder for screenshots, wide and narrow."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

os.environ["MASTER_ADDR"] = "127.0.0.1"
expect.set_options(timeout=20_000)

WIDE, NARROW = {"width": 1280, "height": 900}, {"width": 390, "height": 800}


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        # Debian's wrapper script wants files in /etc.
        yield playwright.chromium.launch(executable_path="/usr/lib/chromium/chromium")


@pytest.fixture
def serve():
    """Starts `tiepoint ui`, and gives its address."""
    with contextlib.ExitStack() as exits:

        def start(target, *options):
            words = ["tiepoint", "ui", str(target), *options]
            process = exits.enter_context(
                subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
            )
            exits.callback(stop, process)
            return process.stdout.readline().split()[-1]

        def stop(process):
            process.terminate()
            assert process.wait(20) == 0

        yield start


@pytest.fixture
def page(browser):
    """It fails the test after a script's error, a dialog, or a request to another host."""
    faults = []

    def on_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "data:")):
            faults.append(request.url)

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    with browser.new_context(viewport=WIDE) as context:
        page = context.new_page()
        page.on("pageerror", lambda fault: faults.append(fault))
        page.on("dialog", lambda fault: faults.append(fault))
        page.on("console", on_console)
        page.on("request", on_request)
        yield page
    assert not faults


@pytest.fixture
def look(page):
    """Sees that nothing sticks out of the page, wide or narrow, and takes the screenshots."""

    def look_at(name):
        for kind, size in (("narrow", NARROW), ("wide", WIDE)):
            page.set_viewport_size(size)
            expect(page.locator("html")).to_have_js_property("scrollWidth", size["width"])
            if folder := os.environ.get("TIEPOINT_TEST_PICTURES"):
                page.mouse.move(0, 0)
                page.wait_for_timeout(500)
                page.screenshot(path=Path(folder, f"{name}-{kind}.png"), full_page=True)

    return look_at
