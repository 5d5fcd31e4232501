"""Firefox through Mozilla's own Marionette client, which downloads no driver."""

import shutil
from contextlib import contextmanager

import pytest

# The client's own preferences switch off telemetry, updates and the other background requests.
# With no name resolved, one that they miss cannot leave either.
_OFFLINE = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "toolkit.telemetry.enabled": False,
    "gfx.webrender.software": True,
}


@contextmanager
def open_firefox(folder):
    """Its downloads go to `folder / "downloads"`."""
    if not (executable := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not installed")
    from marionette_driver.marionette import Marionette

    (downloads := folder / "downloads").mkdir()
    saving = {"browser.download.folderList": 2, "browser.download.dir": str(downloads)}
    saving |= {
        "pdfjs.disabled": True,
        "browser.download.always_ask_before_handling_new_types": False,
    }
    browser = Marionette(
        bin=executable,
        app="fxdesktop",
        port=0,
        headless=True,
        prefs=_OFFLINE | saving,
        workspace=str(folder),
        gecko_log=str(folder / "firefox.log"),
    )
    try:
        browser.start_session()
        browser.set_window_rect(width=1280, height=900)
        yield browser
    finally:
        profile = browser.instance.profile
        browser.cleanup()
        profile.cleanup()
