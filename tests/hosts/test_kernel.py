"""The blocking engine in a real Jupyter kernel."""

import pytest
from jupyter_client.manager import KernelManager


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()
    client.start_channels()

    def run(cell, *, interrupt_at=None):
        """The name and message of the cell's error, if it has one."""

        def hear(message):
            if interrupt_at and interrupt_at in message["content"].get("text", ""):
                manager.interrupt_kernel()

        reply = client.execute_interactive(cell, timeout=60, output_hook=hear, stop_on_error=False)["content"]
        return f"{reply['ename']}: {reply['evalue']}" if reply["status"] == "error" else None

    try:
        client.wait_for_ready(60)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


SETUP = """
import threading, time
from jobflow import Job
from jobflow.blocking import Engine

gate, ran = threading.Event(), threading.Event()

def slow():
    gate.wait(60)

engine = Engine([Job("quick", ran.set), Job("slow", slow)], store="jobflow.db")
engine.start()
"""


def test_an_engine_lives_through_cells_that_block_and_are_interrupted(kernel):
    assert kernel(SETUP) is None
    assert kernel("engine.submit('quick'); assert ran.wait(30)") is None

    # In short sleeps, since a kernel on Windows interrupts none.
    blocked = "print('asleep', flush=True); [time.sleep(0.1) for _ in range(600)]"
    assert kernel(blocked, interrupt_at="asleep") == "KeyboardInterrupt: "

    draining = "threading.Timer(0.5, print, ['waiting'], {'flush': True}).start()\n"
    draining += "item = engine.submit('slow'); engine.drain()"
    assert kernel(draining, interrupt_at="waiting") == "KeyboardInterrupt: "
    assert kernel("assert not engine.asynchronous._session.supervisor.runtime.activity.drains") is None
    assert kernel("assert engine.item(item).state == 'running'") is None
    assert kernel("gate.set(); engine.drain(); assert engine.item(item).state == 'done'") is None

    assert kernel("engine.stop(); assert engine.status().stations == []") is None
    assert "notebook" in kernel("Engine([Job('heavy', slow, run_in='process')], store=':memory:').start()")
