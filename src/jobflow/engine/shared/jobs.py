"""The jobs that an engine has, and the work that the store has for them."""

from jobflow.engine.shared.settings import Settings
from jobflow.model.job import Job
from jobflow.protocols.store import Survey


class LoadedJobs(dict[str, Job]):
    """By name. Only the `JobLoader` changes it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__((job.name, job) for job in settings.jobs)
        self._run, self._poll = settings.run, settings.poll

    def runs(self, job: str) -> bool:
        return job in self and (self._run is None or job in self._run)

    def polls(self, job: str) -> bool:
        return job in self and (self._poll is None or job in self._poll)


class Outlook:
    """What the store last said about where there is work. Only the `Dispatcher` changes it."""

    def __init__(self) -> None:
        self.survey = Survey({}, (), None, {})
        self.work: dict[str, int] = {}  # the jobs that have due items, with their top priority
        self.exhausted: set[str] = set()  # those of them whose last claim got fewer items than it asked for

    def update(self, survey: Survey) -> set[str]:
        """Gives the jobs that have got work, or run out of it, or may have."""
        work = dict.fromkeys(survey.suspects, 0) | dict(survey.ready)
        news = (work.keys() ^ self.work.keys()) | self.exhausted
        self.survey, self.work, self.exhausted = survey, work, set()
        return news

    def revision(self, scope: str) -> int:
        """The latest revision of a scope that the dispatcher watches."""
        return self.survey.revisions.get(scope, 0)
