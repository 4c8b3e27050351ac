"""Chromium on the rig's login machine, with a record of what its pages have asked for and complained of."""

import contextlib
import shlex
import shutil
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.requirements import require_programs

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
_PATIENCE_MILLISECONDS = 90_000


@contextlib.contextmanager
def open_page(console, folder, **options):
    """At the end, no page has asked another host for anything, and the console's own have logged no error."""
    require_programs("chromium")
    program = folder / "chromium"
    program.write_text(f'#!/bin/sh\nexec {shlex.join([*console.rig.prefix(), shutil.which("chromium")])} "$@"\n')
    program.chmod(0o755)
    expect.set_options(timeout=_PATIENCE_MILLISECONDS)
    requests, errors = [], []

    def note_message(message):
        # Chromium itself logs each call that is refused or not answered. Tests check what the page makes of those.
        is_call = message.text.startswith("Failed to load resource") and "/api/v1/" in message.location["url"]
        if message.type == "error" and not is_call:
            note_error(message.page, message.text)

    def note_error(page, text):
        if page is None or urlsplit(page.url).port == console.port:
            errors.append(text)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_FLAGS)
        try:
            context = browser.new_context(**options)
            context.set_default_timeout(_PATIENCE_MILLISECONDS)
            context.on("request", lambda request: requests.append(urlsplit(request.url)))
            context.on("console", note_message)
            context.on("weberror", lambda error: note_error(error.page, error.error.stack))
            yield context.new_page()
        finally:
            browser.close()
    assert errors == []
    assert {each.hostname for each in requests if each.scheme not in ("data", "blob")} == {"127.0.0.1"}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, label):
    return page.get_by_label(label, exact=True)


def cluster_state(page):
    return page.locator(".page-head").get_by_role("status")


def job_panel(page):
    return page.get_by_role("region", name="Job", exact=True)
