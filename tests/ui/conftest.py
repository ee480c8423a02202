import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.sites import cannot_run

_QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def browser():
    """For one test, since Playwright keeps an event loop running in this thread."""
    program = os.environ.get("DISTJOB_TEST_CHROMIUM") or shutil.which("chromium")
    if not program:
        cannot_run("no chromium is on the PATH: set DISTJOB_TEST_CHROMIUM")
    expect.set_options(timeout=180_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@pytest.fixture
def page(browser, airflow):
    page = log_in(browser, airflow.url, airflow.password)
    yield page
    shoot(page, "last")


def log_in(browser, url, password):
    page = browser.new_page(base_url=url, viewport={"width": 1440, "height": 1000})
    page.set_default_timeout(180_000)
    page.requested = []
    page.on("request", lambda request: page.requested.append(request.url))
    page.goto("/")
    page.locator("input[name=username]").fill("admin")
    page.locator("input[name=password]").fill(password)
    page.locator("button[type=submit]").click()
    page.wait_for_url(lambda url: "/auth" not in url)
    return page


def shoot(page, name):
    folder = Path(__file__).parents[2] / "build/screenshots"
    page.screenshot(path=folder / f"{name}.png")
