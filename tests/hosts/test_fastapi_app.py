"""examples/fastapi_app.py, under two real uvicorn workers."""

import hashlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
from support.flows import files_in

from jobflow.blocking import Client

EXAMPLES = Path(__file__).parents[2] / "examples"
LIMIT = 100_000


def until(check):
    deadline = time.monotonic() + 60
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_two_workers_take_documents_through_a_check_and_shut_down_cleanly(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--app-dir", EXAMPLES, "--workers", "2", "--fd", str(listener.fileno()), "--no-access-log"]
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "fastapi_app:app", *options],
            cwd=tmp_path,
            env=os.environ | {"INTAKE_DATA": "data", "INTAKE_MAX_UPLOAD_BYTES": str(LIMIT)},
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with httpx.Client(base_url=url, timeout=60, trust_env=False, headers={"connection": "close"}) as http:
            archived = use(http)
    finally:
        server.terminate()
        log = server.communicate(timeout=60)[1]

    assert (server.returncode, log.count("Application shutdown complete")) == (0, 2)
    assert "Traceback" not in log
    with Client(tmp_path / "data/jobflow.db") as client:
        assert client.status().stations == []
    assert {name: text for name, text in files_in(tmp_path).items() if "jobflow.db" not in name} == archived


def use(http):
    until(lambda: http.get("/health").json()["engines"] == 2)
    archived = {}
    for name in ("letter.txt", "../outside.txt", "Grüße <b>&.txt"):
        content = name.encode() * 100
        accepted = http.post("/documents", params={"name": name}, content=content)
        assert accepted.status_code == 202
        place = f"/documents/{accepted.json()['id']}"
        until(lambda place=place: http.get(place).json()["state"] == "held")
        held = http.get(place).json()
        assert (held["name"], held["sha256"]) == (name, hashlib.sha256(content).hexdigest())

        releases = [http.post(f"{place}/release", json={"by": by}).status_code for by in ("", "one", "two")]
        assert releases == [422, 200, 409]
        until(lambda place=place: http.get(place).json()["state"] == "done")
        archived[f"data/archive/{held['id']}"] = content

    for body in (b"x" * (LIMIT + 1), iter([b"x" * LIMIT, b"x"])):  # with and without a declared length
        assert http.post("/documents", params={"name": "big"}, content=body).status_code == 413
    assert http.get("/documents/unknown").status_code == 404
    assert http.get("/health").status_code == 200
    return archived
