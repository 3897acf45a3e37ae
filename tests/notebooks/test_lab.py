"""JupyterLab as `make lab` starts it: every link of every page opens under its root."""

import json
import os
import posixpath
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import pytest

from coregate import cli
from support import ROOT, links, pages


def listens(port):
    """The server writes its account of itself a moment before it takes connections."""
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def jupyterlab(root, runtime):
    """Yields the server's own account of itself, and a function that fetches one of its paths."""
    command = [sys.executable, "-m", "coregate", "lab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", "--port=0", "--IdentityProvider.token=test"]
    environment = os.environ | {"JUPYTER_RUNTIME_DIR": str(runtime)}
    with subprocess.Popen(command, cwd=root, env=environment) as server:
        try:
            deadline, info = time.monotonic() + 120, ""
            while not (info.rstrip().endswith("}") and listens(json.loads(info)["port"])):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
                info = "".join(path.read_text() for path in runtime.glob("jpserver-*.json"))
            url, direct = json.loads(info)["url"], build_opener(ProxyHandler({}))
            yield lambda path: json.load(direct.open(f"{url}{quote(path)}?token=test&content=0"))
        finally:
            server.kill()


@pytest.mark.parametrize("laid_out", [False, True], ids=["checkout", "after init"])
def test_every_link_opens(tmp_path, laid_out):
    root = tmp_path / "mine" if laid_out else ROOT
    if laid_out:
        cli.init(root)
    assert cli.lab_options(root)[-1].endswith("00_start_here.ipynb")
    assert "coregate lab" in (ROOT / "Makefile").read_text()
    targets = {
        posixpath.normpath(posixpath.join(page.parent.relative_to(root).as_posix(), name))
        for page in pages(root)
        for name, _ in links(page)
        if name
    }
    assert {"docs/study.md", "figures/published/scorecard.png"} <= targets
    with jupyterlab(root, tmp_path / "runtime") as fetch:
        for target in ["README.md", *sorted(targets)]:
            assert fetch(f"api/contents/{target}")["path"] == target
        with pytest.raises(HTTPError, match="404"):
            fetch("api/contents/docs/absent.md")
