"""The event loop's end of the pipes to the Engine's process."""

import asyncio
import itertools
import json
import logging
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mobius.components.errors import MobiusError, Problem, Refused
from mobius.exporter.runtime.engine import Sampling
from mobius.exporter.server.errors import ApiError

CRASH = Problem("The Engine's process ended.", "Check the free memory, and the runtime's messages above.")
FAILED = "The Engine has failed. Restart the server."


@dataclass
class Ticket:
    """A request's place in the server, and the tokens that it has yet to send."""

    id: int
    in_engine: bool = False
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None
    error: ApiError | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def fail(self, status: int, message: str) -> None:
        self.error = ApiError(status, message)
        self.changed.set()

    async def take(self) -> tuple[list[int], str | None]:
        """All the tokens since the last call: a loop or a client that falls behind gets fewer, larger pieces."""
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error
        tokens, self.tokens = self.tokens, []
        return tokens, self.finish


class Link:
    def __init__(self, package: Path, max_queue: int, draft: bool | Path) -> None:
        self.healthy = False
        self.limits: dict[str, int] = {}  # max_length, and the fields of Pool
        self.load: dict[str, int] = {}
        self.drafted = 0
        self.tickets: dict[int, Ticket] = {}
        self._package, self._max_queue, self._ids = package, max_queue, itertools.count()
        self._draft = json.dumps(draft, default=str)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the Engine, and wait until it is warm."""
        command = (sys.executable, "-P", "-m", f"{__package__}.worker", self._package, self._draft)
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=1 << 26)
        assert process.stdin and process.stdout
        self._stdin, self._stdout = process.stdin, process.stdout
        try:
            self.limits, self.healthy = await self._read(), True
            reader = asyncio.create_task(self._deliver())
            try:
                yield
            finally:
                reader.cancel()
        finally:
            self._stdin.close()
            await process.wait()

    @contextmanager
    def ticket(self) -> Iterator[Ticket]:
        """However the block ends, the request's slot and blocks are freed."""
        if not self.healthy:
            raise ApiError(503, FAILED)
        if len(self.tickets) >= self.limits["slots"] + self._max_queue:
            raise ApiError(429, f"The server already holds {len(self.tickets)} requests. Try again later.")
        ticket = Ticket(next(self._ids))
        self.tickets[ticket.id] = ticket
        try:
            yield ticket
        finally:
            del self.tickets[ticket.id]
            if ticket.in_engine and not ticket.finish:
                self._write([ticket.id])

    def submit(self, ticket: Ticket, prompt: list[int], sampling: Sampling, open_ended: bool) -> None:
        ticket.in_engine = True
        self._write([ticket.id, prompt, asdict(sampling), open_ended])

    def _write(self, message: list[Any]) -> None:
        if self.healthy:
            self._stdin.write(json.dumps(message).encode() + b"\n")

    async def _read(self) -> Any:
        line = await self._stdout.readline()
        message = json.loads(line) if line.endswith(b"\n") else {"failure": asdict(CRASH)}
        if "failure" in message:
            raise (Refused if message.get("refused") else MobiusError)(Problem(**message["failure"]))
        return message

    async def _deliver(self) -> None:
        try:
            while True:
                step = await self._read()
                self.load, self.drafted = step["load"], step["drafted"]
                for job_id, token, finish in step["events"]:
                    if ticket := self.tickets.get(job_id):
                        if token is not None:
                            ticket.tokens.append(token)
                        ticket.finish = finish
                        ticket.changed.set()
                for job_id, status, message in step["errors"]:
                    if ticket := self.tickets.get(job_id):
                        ticket.fail(status, message)
        except MobiusError as error:
            logging.getLogger(__package__).error("Error: %s", error)
        finally:
            self.healthy, self.load = False, {}
            for ticket in self.tickets.values():
                if not ticket.finish:
                    ticket.fail(503, FAILED)
