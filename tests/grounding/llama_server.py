"""Starting llama.cpp's server on loopback."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

PROGRAM = os.environ.get("COUNTERPROBE_LLAMA_SERVER") or shutil.which("llama-server")


@contextmanager
def llama_server(model, *options):
    """Its address and its process. It may still be loading."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = free.getsockname()
    command = [PROGRAM, "--host", place[0], "--port", place[1], "-t", 1, "-m", model, *options]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection(place):
                    break
                time.sleep(0.05)
            yield f"http://{place[0]}:{place[1]}/v1", process
        finally:
            process.kill()
