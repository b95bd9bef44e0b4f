"""Count the time that a training waits for its saves, and report each save once its outcome is certain."""

import logging
from collections import deque

from tensorkeep.catalog.stored import source_name
from tensorkeep.job.job import Job
from tensorkeep.job.progress import Progress
from tensorkeep.saving.failure import Clock
from tensorkeep.saving.save import Outcome, Save
from tensorkeep.saving.watching.pulse import Pulse
from tensorkeep.saving.watching.report import SaveReport
from tensorkeep.writing.stopwatch import PHASES

logger = logging.getLogger("tensorkeep")


class Reporter:
    """As a context, which may be nested, it surrounds each wait of the training thread."""

    def __init__(self, job: Job, progress: Progress, pulse: Pulse, clock: Clock) -> None:
        self._job, self._progress, self._pulse, self._clock = job, progress, pulse, clock
        self.unreported: deque[Save] = deque()
        self.longest_save = 0.0
        self.waiting_since = 0.0
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self.waiting_since = self._clock.monotonic()
            self._progress.turn_to("waiting")

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._progress.turn_to("training")
            if self.unreported:
                self.unreported[-1].waited += self._clock.monotonic() - self.waiting_since
            self.deliver()

    def deliver(self) -> None:
        """Report the saves that are durable or given up."""
        while self.unreported and (self.unreported[0].sequel or self.unreported[0].outcome is Outcome.DURABLE):
            report = self._report(self.unreported.popleft())
            if report.problem:
                self._pulse.requests.answer_failure(report.step, report.problem)
            self._pulse.note_report(report)
            self.longest_save = max(self.longest_save, sum(report.phases.values()), report.waited)
            if self._job.leads:
                logger.info("%s", report)
            self._call_user(report)

    def _call_user(self, report: SaveReport) -> None:
        on_save = self._job.options.on_save
        try:
            if on_save:
                on_save(report)
        except Exception:  # A tracker that is down must not end the training, least of all on one rank alone.
            logger.exception("on_save failed for step %d, and training goes on.", report.step)

    def _report(self, save: Save) -> SaveReport:
        job, records = self._job, save.records
        cost = records[-1].cost if records else None
        return SaveReport(
            save.step,
            "failed" if save.error else "durable",
            save.waited,
            save.seconds,
            written=sum(sizes.written for sizes in save.sizes),
            borrowed=sum(sizes.borrowed for sizes in save.sizes),
            phases={name: sum(watch.seconds[name] for watch in save.watches) for name in PHASES},
            slowest_rank=cost.slowest_rank if cost else None,
            slowest_host=cost.slowest_host if cost else None,
            mirror_lag=job.mirror.lag if job.mirror and job.leads else None,
            source=source_name(job.storage, records[-1].number) if records else None,
            problem=(str(save.error) or type(save.error).__name__) if save.error else None,
        )
