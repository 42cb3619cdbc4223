import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

# The headless shell comes first, because it spends no time on a window and a browser's own pages.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
# Frames are costly to draw without a GPU. A notification's progress bar is its timer, and so must run.
NO_ANIMATIONS = """{
    const sheet = new CSSStyleSheet();
    sheet.replaceSync(`:not(.Toastify__progress-bar), ::before, ::after {
        animation-duration: 1ms !important;
        animation-iteration-count: 1 !important;
        transition: none !important;
    }`);
    document.adoptedStyleSheets.push(sheet);
}"""


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, PROGRAMS)), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


# It lasts for one module: Playwright keeps an event loop running in this thread, which others cannot have.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def new_context(browser, **options):
    context = browser.new_context(**options)
    context.add_init_script(NO_ANIMATIONS)
    return context


def log_in(browser, url, name, **context):
    """A new page, at the spawn form. What goes wrong in its scripts is collected in `page.errors`."""
    page = new_context(browser, **context).new_page()
    page.errors = []
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.goto(f"{url}/login")
    page.fill("#username_input", name)
    page.fill("#password_input", "any")
    page.click("#login_submit")
    page.wait_for_url("**/spawn")
    return page


def offer(page, model, access=""):
    """An offer's radio button, such as ("A100", "MIG slice 1g.5gb"). Without `access`, the model's first."""
    name = re.compile(f"{re.escape(model)}.*{re.escape(access)}")
    return page.locator("#gpu-models").get_by_role("radio", name=name).first


def pick(page, model, access="", count=None, wait=None):
    """Picks an offer, or "No GPU". `wait` is the value of `gpu_wait`: "background" or "true"."""
    offer(page, model, access).check()
    if count:
        page.get_by_label("Number of GPUs").select_option(str(count))
    if wait:
        page.locator(f"[name=gpu_wait][value={wait}]").check()
