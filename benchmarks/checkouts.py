"""Timing another built checkout of the package, such as a release. Each runs in a process of its own."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

THIS = Path(__file__).resolve().parents[1]


@contextmanager
def serving(script, checkout):
    """Runs `script` on a checkout's package. Yields a function from a request to the script's answer.

    The script reads each request from a line of JSON, and prints its answer as one.
    """
    if not (checkout / "dimkrum" / "_native").is_dir():  # Python would fall back on the installed package
        raise FileNotFoundError(f"{checkout} is not a built checkout")
    command, environment = [sys.executable, script, "--serve"], os.environ | {"PYTHONPATH": str(checkout)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=environment, **pipes) as server:

        def ask(request=None):
            print(json.dumps(request), file=server.stdin)
            return json.loads(server.stdout.readline())

        yield ask
