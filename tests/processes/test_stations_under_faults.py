import random
import signal
from collections import defaultdict
from itertools import accumulate, pairwise

import anyio
import pytest
from support.flows import drop, eventually, files_in, queued
from support.workers import CONCURRENCY, capturing, notes, workers

from jobflow import Client

FILES, LEASE = 2000, 1.5


@pytest.mark.timeout(300)
async def test_three_stations_survive_kills_stops_lost_notifications_and_a_restart_of_postgresql(
    postgres_server, postgres_url, inbox, tmp_path
):
    chance, most_running = random.Random(5), 0
    contents = sorted(f"file {number}".encode() for number in range(FILES))

    async def watch_for(seconds):
        nonlocal most_running
        with anyio.move_on_after(seconds):
            while True:
                jobs = [item.job for item in await client.items(state="running")]
                most_running = max(most_running, jobs.count("import"), jobs.count("export"))
                await anyio.sleep(0.02)

    async def all_filed():
        await watch_for(0.5)
        return len(await client.items(state="done")) == FILES and not queued(inbox)

    async with Client(postgres_url) as client:
        with workers(capturing, postgres_url, tmp_path) as start:
            stations = [start(lease=LEASE, deaf=number > 0) for number in range(3)]
            faults = ["kill", "stop", "kill", "restart", "stop", "kill", "stop", "kill"]
            for wave, fault in enumerate(faults):
                for number, content in enumerate(contents[wave :: len(faults)]):
                    drop(tmp_path, "draft", content).rename(inbox / f"{wave}-{number}")
                await eventually(lambda: client.items(state="running"), seconds=60)
                await watch_for(chance.uniform(0, 0.3))
                victim = chance.randrange(3)
                if fault == "kill":
                    stations[victim].kill()
                    stations[victim] = start(lease=LEASE, deaf=victim > 0)
                elif fault == "stop":
                    stations[victim].send_signal(signal.SIGSTOP)
                    await watch_for(LEASE * 1.5)
                    stations[victim].send_signal(signal.SIGCONT)
                else:
                    await anyio.to_thread.run_sync(postgres_server.restart)
            await eventually(all_filed, seconds=200)
        items = await client.items()

    assert sorted(files_in(inbox / "done").values()) == contents
    assert [item.state for item in items] == ["done"] * FILES
    assert any(entry.what == "crashed" for item in items for entry in item.history)
    assert 1 < most_running <= CONCURRENCY

    # An attempt is valid if the store accepted its result. The handlers say when each really ran.
    ran = {(entry["id"], entry["job"], entry["attempt"], entry["pid"]): entry for entry in notes(tmp_path)}
    edges = defaultdict(list)
    for item in items:
        accepted = [entry for entry in item.attempts if entry.what == "done"]
        assert [entry.job for entry in accepted] == ["import", "export"]
        valid = [
            ran[item.id, entry.job, entry.attempt, int(entry.station.split(":")[-2])] for entry in accepted
        ]
        assert all(earlier["ended"] <= later["began"] for earlier, later in pairwise(valid))
        for entry in valid:
            edges[entry["job"]] += [(entry["began"], 1), (entry["ended"], -1)]
    for changes in edges.values():
        assert max(accumulate(change for _, change in sorted(changes))) <= CONCURRENCY
