"""The services that make up an engine. A new one is added here, and nowhere else."""

from jobflow.engine.dispatch.dispatcher import Dispatcher
from jobflow.engine.dispatch.lanes import Lanes
from jobflow.engine.execute.runner import Runner
from jobflow.engine.intake.idle_scanner import IdleScanner
from jobflow.engine.intake.locks import Locks
from jobflow.engine.intake.pollers import Pollers
from jobflow.engine.intake.scheduler import Scheduler
from jobflow.engine.maintenance.actions import Actions
from jobflow.engine.maintenance.alerts import Alerts
from jobflow.engine.maintenance.clock_watch import ClockWatch
from jobflow.engine.maintenance.finalizer import Finalizer
from jobflow.engine.maintenance.heartbeat import Heartbeat
from jobflow.engine.maintenance.pruner import Pruner
from jobflow.engine.maintenance.reporter import Reporter
from jobflow.engine.maintenance.retention import Retention
from jobflow.engine.maintenance.stocktaking import Stocktaking
from jobflow.engine.maintenance.subscribers import Subscribers
from jobflow.engine.maintenance.sweeper import Sweeper
from jobflow.engine.maintenance.ticker import Ticker
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.mounts import Mounts
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service


def assemble(runtime: Runtime, loader: JobLoader) -> list[Service]:
    """In the order in which they start and stop. Work flows down the list, so each stops after its source."""
    heartbeat = Heartbeat(runtime)
    retention = Retention(runtime, loader, heartbeat)
    mounts = Mounts(runtime, loader)
    locks = Locks(runtime, heartbeat)
    idle_scanner = IdleScanner(runtime)
    lanes = Lanes(runtime, loader)
    runner = Runner(runtime, loader, mounts)
    finalizer = Finalizer(runtime, loader, mounts, heartbeat, retention)
    return [
        loader,
        ClockWatch(runtime),
        heartbeat,
        retention,
        mounts,
        # Items arrive,
        locks,
        Pollers(runtime, loader, locks, mounts, idle_scanner),
        idle_scanner,
        Scheduler(runtime),
        Alerts(runtime),
        # are run,
        Dispatcher(runtime, runner, lanes),
        runner,
        # and are cleared away.
        finalizer,
        Sweeper(runtime, finalizer),
        Stocktaking(runtime, loader),
        Actions(runtime),
        lanes,  # after filing, since a turn may hold the mount
        Pruner(runtime, heartbeat, retention),
        Reporter(runtime),
        Ticker(runtime),
        Subscribers(runtime),  # stays last, since it closes the streams of events
    ]
