"""Which requests enter the Engine, and when. It never preempts, so each reserves every block that it may need."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from mobius.components.errors import Refused
from mobius.exporter.runtime.drafts import HeadEngine
from mobius.exporter.runtime.engine import Engine, Request, Sampling
from mobius.exporter.runtime.pool import Pool

FIRST_STRETCH = 4  # blocks


@dataclass
class Job:
    id: int
    prompt: list[int]
    sampling: Sampling
    open_ended: bool  # may run to the end of the context, but seldom does
    reply: list[int] = field(default_factory=list)
    blocks: int = 0


class Scheduler:
    """First come, first served.

    An open-ended job reserves for one stretch of its reply at a time, each as long as all before it. Between stretches
    it holds nothing and waits at the head of the queue, so it cannot deadlock; the prefix cache keeps most of its work.
    """

    def __init__(self, engine: Engine, pool: Pool) -> None:
        self.engine, self.pool = engine, pool
        self.waiting: deque[Job] = deque()
        self.running: dict[Request, Job] = {}
        self.reserved = 0
        self.drafted = 0  # tokens that were not the first of their request in their step

    def cancel(self, job_id: int) -> None:
        self.waiting = deque(job for job in self.waiting if job.id != job_id)
        for request in [request for request, job in self.running.items() if job.id == job_id]:
            self._release(request)

    def step(self) -> dict[str, Any]:
        """Admit what fits, and run the model once. Events are (id, token, finish); errors are (id, status, message)."""
        events, errors, served = [], self._admit(), set()
        for event in self.engine.step() if self.running else ():
            if event.request is None:
                errors += self._unblock()
                continue
            job, finish = self.running[event.request], event.finish
            if event.token is not None:
                job.reply.append(event.token)
                self.drafted += job.id in served
                served.add(job.id)
            if finish:
                self._release(event.request)
            if finish == "length" and job.open_ended and len(job.reply) < job.sampling.max_generated_tokens:
                self.waiting.appendleft(job)
                finish = None
            events.append((job.id, event.token, finish))
        load = {"running": len(self.running), "waiting": len(self.waiting), "reserved": self.reserved}
        return {"events": events, "errors": errors, "load": load, "drafted": self.drafted}

    def _admit(self) -> list[tuple[int, int, str]]:
        errors = []
        while self.waiting and len(self.running) < self.pool.slots:
            job = self.waiting[0]
            sampling = self._stretch(job) if job.open_ended else job.sampling
            job.blocks = self.pool.blocks_for(len(job.prompt) + len(job.reply) + sampling.max_generated_tokens)
            if self.reserved + job.blocks > self.pool.blocks:
                break
            self.waiting.popleft()
            try:
                self.running[self.engine.submit(job.prompt + job.reply, sampling)] = job
                self.reserved += job.blocks
            except Refused as error:
                errors.append((job.id, 400, error.problems[0].cause))
        return errors

    def _stretch(self, job: Job) -> Sampling:
        whole, done = job.sampling, len(job.reply)
        reread = len(job.prompt) if isinstance(self.engine, HeadEngine) and whole.seed is None else 0  # no prefix cache
        most = min(whole.max_generated_tokens - done, max(done + reread, FIRST_STRETCH * self.pool.block_size))
        least = min(most, max(0, (whole.min_generated_tokens or 0) - done))
        seed = None if whole.seed is None else (whole.seed + done) % 2**64
        return replace(whole, max_generated_tokens=most, min_generated_tokens=least, seed=seed)

    def _unblock(self) -> list[tuple[int, int, str]]:
        """The Engine would retry an undone step for ever, and does not say whose fault it was."""
        guided = [request for request, job in self.running.items() if job.sampling.json_schema]
        message = "The Engine could not follow the JSON schema of a request in this batch."
        if not guided:
            message = "The Engine could not run this batch."
        return [(self._release(request).id, 500, message) for request in guided or list(self.running)]

    def _release(self, request: Request) -> Job:
        self.engine.close(request)
        self.reserved -= self.running[request].blocks
        return self.running.pop(request)
