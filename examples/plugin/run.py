"""Run jobs whose kinds come from an installed plugin."""

from pathlib import Path

import anyio

from jobflow import Engine, load_jobs


async def main(file: Path) -> None:
    async with Engine(load_jobs(file), store=":memory:") as engine:
        await engine.drain()
        for item in await engine.items("orders"):
            print(item.data["id"], item.data["customer"], item.state)


if __name__ == "__main__":
    anyio.run(main, Path(__file__).with_name("jobs.toml"))
