"""APScheduler with its SQLAlchemy store on SQLite, which syncs each commit."""

import time
from datetime import UTC, datetime

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler
from sqlalchemy import create_engine, event

from benchmarks.trials.tools import Figures, expect, lateness, time_in_june, time_to_set_up

starts: list[tuple[int, float]] = []  # a stored job's function must be importable, so it cannot be a closure


def work(number: int) -> None:
    starts.append((number, time.time()))


def _scheduler(journal: str, threads: int = 10) -> BackgroundScheduler:
    database = create_engine("sqlite:///apscheduler.db")
    event.listen(database, "connect", lambda new, _: new.execute(f"PRAGMA journal_mode={journal}"))
    return BackgroundScheduler(
        jobstores={"default": SQLAlchemyJobStore(engine=database)},
        executors={"default": ThreadPoolExecutor(threads)},
        job_defaults={"misfire_grace_time": None},  # by default it skips a job that is a second late
        timezone=UTC,
    )


def schedules(n: int, journal: str, threads: int) -> Figures:
    scheduler, due = _scheduler(journal, threads), time.time() + time_to_set_up(n)
    for number in range(n):
        scheduler.add_job(work, "interval", [number], hours=1, start_date=datetime.fromtimestamp(due, UTC))
    scheduler.start()
    expect("set up in time", time.time() < due, True)
    while len(starts) < n and time.time() < due + 30:
        time.sleep(0.005)
    scheduler.shutdown()
    expect("jobs run", len(starts), n)
    return lateness(n, due, starts)


def start(n: int, times: int, journal: str) -> Figures:
    began = time.perf_counter()
    scheduler = _scheduler(journal)
    for number in range(n):
        minute, hour, day = time_in_june(number, times)
        scheduler.add_job(work, "cron", [number], id=str(number), minute=minute, hour=hour, day=day, month=6)
    scheduler.start()  # stores the jobs, without waking the scheduler for each
    seconds = time.perf_counter() - began
    expect("jobs with a next run", sum(bool(job.next_run_time) for job in scheduler.get_jobs()), n)
    scheduler.shutdown()
    return {"seconds": seconds}
