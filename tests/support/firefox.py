"""Drives Firefox through its Marionette protocol, because Playwright does not support the ESR releases."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

_TIMEOUT_S = 90
_KEY_CODES = {"Enter": "\ue007", "\n": "\ue007"}


def _wait_for_file(directory, pattern):
    """Return the first non-empty file in `directory` that matches `pattern`, as soon as one exists."""
    deadline = time.monotonic() + _TIMEOUT_S
    while not (paths := [path for path in directory.glob(pattern) if path.stat().st_size]):
        assert time.monotonic() < deadline, f"Firefox did not write {directory / pattern}"
        time.sleep(0.05)
    return paths[0]


class FirefoxPage:
    """The part of Playwright's `Page` that the persistence test uses."""

    def __init__(self, stream, download_directory):
        self._stream = stream
        self._download_directory = download_directory
        self.keyboard = SimpleNamespace(press=lambda key: self._press_keys([key]), type=self._press_keys)
        self._read_message()  # the greeting
        self._send_command("NewSession")

    def _read_message(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))

    def _send_command(self, name, **parameters):
        message = json.dumps([0, 0, f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._read_message()
        assert error is None, error
        return result

    def _press_keys(self, keys):
        events = [{"type": event, "value": _KEY_CODES.get(key, key)} for key in keys for event in ("keyDown", "keyUp")]
        self._send_command("PerformActions", actions=[{"type": "key", "id": "keyboard", "actions": events}])

    def goto(self, url):
        self._send_command("Navigate", url=url)

    def reload(self):
        self._send_command("Refresh")

    def evaluate(self, expression):
        return self._send_command("ExecuteScript", script=f"return {expression}", args=[])["value"]

    @contextmanager
    def expect_download(self):
        download = SimpleNamespace()
        yield download
        path = _wait_for_file(self._download_directory, "*.csv")
        download.value = SimpleNamespace(save_as=partial(shutil.move, path))


@contextmanager
def launch_firefox(executable, profile_directory):
    """Start a headless Firefox with a new profile in the empty `profile_directory`, and yield its page."""
    preferences = {
        "marionette.port": 0,  # Firefox selects a free port, and writes it to the profile.
        "network.dns.disabled": True,
        "browser.download.folderList": 2,  # selects browser.download.dir
        "browser.download.dir": str(profile_directory),
        "browser.download.alwaysOpenPanel": False,
    }
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items())
    (profile_directory / "user.js").write_text("".join(lines))
    command = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile_directory]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port = int(_wait_for_file(profile_directory, "MarionetteActivePort").read_text())
            with (
                socket.create_connection(("127.0.0.1", port), _TIMEOUT_S) as connection,
                connection.makefile("rwb") as stream,
            ):
                yield FirefoxPage(stream, profile_directory)
        finally:
            process.terminate()
