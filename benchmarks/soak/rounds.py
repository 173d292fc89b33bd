"""The soak, as rounds of traffic. After each, the server must be idle and its counters must match the ledger."""

import asyncio
import math
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from random import Random
from urllib.parse import urlsplit

from benchmarks.servers import Server
from benchmarks.soak.cases import BAD, GOOD, Subject, choose_subjects, endless, fresh_prompt
from benchmarks.soak.client import Manner
from benchmarks.soak.interference import batch_work, check_foreign_input, stalling
from benchmarks.soak.ledger import UNCOUNTED, Check, Ledger
from benchmarks.soak.probe import Probe
from benchmarks.soak.requests import Requests
from benchmarks.soak.session import TURN, hold_session
from omnirt.cli.bench.http_client import Endpoint
from omnirt.worker.loop import IDLE_S

KV_TOKENS = 2048
_CALLERS = 4
_ROUND_S = 30
_FULL_LOAD_S = 300  # A shorter soak sends fewer batch requests.
_ROUND_ABORTS = 100
_RELEASE_S = 20  # A step in flight ends well within this, and requests that ran on unheard would not.
_GROWTH = 0.05
_SPARE_FILES = 8  # for decoders that start late and connections that are still closing


class Soak:
    def __init__(self, server: Server, seed: int, timeout_s: float) -> None:
        self.ledger = Ledger()
        self.kills = self.aborts = 0
        self.memory: dict[str, Counter[str]] = {}
        self._random, self._timeout_s = Random(seed), timeout_s
        self._endpoint, self._probe = Endpoint(server.endpoint.url, timeout_s=timeout_s), Probe(server)
        self._requests = Requests(urlsplit(server.endpoint.url).port or 80, self.ledger, timeout_s)
        self._pid = server.pid
        self._subjects: list[Subject] = []
        self._bad_counters: dict[str, str] = {}

    async def run(self, seconds: float, aborts: int) -> None:
        """The kills come last, so that memory is compared within one life of each worker."""
        try:
            await self._prepare()
            ends = time.monotonic() + seconds
            await self._mix(seconds / 4, least_rounds=2, kills=False)
            await self._beside_batch_work(min(1, seconds / _FULL_LOAD_S))
            await self._compare_memory(aborts)
            await self._mix(max(seconds / 3, ends - time.monotonic()), least_rounds=1, kills=True)
            await self._roll_call()
        except TimeoutError as error:
            self.ledger.fault(Check.HANG, f"the soak stopped: {error}")
            return
        for kind in (*GOOD, TURN):
            if not self.ledger.endings[kind, "finished"]:
                self.ledger.fault(Check.GOOD, f"{kind}: none was answered")

    async def _prepare(self) -> None:
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._timeout_s):
                self._subjects = await choose_subjects(self._requests.port, 2 * _CALLERS, self._random)
        except TimeoutError:
            raise TimeoutError("the idle server does not answer") from None
        for name in BAD:  # What a route refuses before the engine sees it is in no counter.
            before = await self._probe.ended()
            await self._requests.bad(name, UNCOUNTED)
            counted = await self._probe.ended() - before
            self._bad_counters[name] = "invalid" if counted else UNCOUNTED
        self.ledger.forget()
        print(f"the idle server's answers: in {time.monotonic() - began:.0f} s", file=sys.stderr)

    @asynccontextmanager
    async def _round(self, name: str) -> AsyncIterator[None]:
        began, before = time.monotonic(), await self._probe.ended()
        yield
        deadline = time.monotonic() + _RELEASE_S
        # A request that is still being read or decoded shows in no gauge, so the counters get the same time.
        while True:
            held, counted = await self._probe.held(), await self._probe.ended() - before
            if not (held or self.ledger.discrepancies(counted)) or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.05)
        if held:
            self.ledger.fault(Check.RELEASED, f"{_RELEASE_S} s after {name}: {held}")
        for discrepancy in self.ledger.discrepancies(counted):
            self.ledger.fault(Check.COUNTED, f"{name}: {discrepancy}")
        self.ledger.forget()
        print(f"{name}: {dict(counted)} in {time.monotonic() - began:.0f} s", file=sys.stderr)
        if self.ledger.faults[Check.HANG]:
            raise TimeoutError("later rounds would only wait as well")

    async def _callers(self, call: Callable[[int, Random], Awaitable[None]]) -> None:
        """Each draws from a stream of its own, so that a seed gives the same requests however they interleave."""
        await asyncio.gather(*(call(caller, Random(self._random.random())) for caller in range(_CALLERS)))

    def _subject(self, caller: int, random: Random) -> Subject:
        """No two callers share one, so output that reaches the wrong caller is always wrong."""
        return random.choice(self._subjects[caller::_CALLERS])

    async def _mix(self, seconds: float, least_rounds: int, kills: bool) -> None:
        rounds = max(least_rounds, round(seconds / _ROUND_S))
        for index in range(rounds):
            await self._mixed_round(seconds / rounds, index % 2 == 1, kills)

    async def _mixed_round(self, seconds: float, exact: bool, kills: bool) -> None:
        """In an `exact` round nobody leaves before the first byte, so the server has to count every request."""
        ends = time.monotonic() + seconds

        async def call(caller: int, random: Random) -> None:
            while time.monotonic() < max(ends, self.ledger.down_until):
                subject, kind, draw = self._subject(caller, random), random.choice(list(GOOD)), random.random()
                if caller < 2 and random.random() < 0.15:
                    leaves_after_s = random.uniform(0, 3) if draw < 0.3 and not exact else None
                    await hold_session(self._endpoint, self.ledger, subject, leaves_after_s)
                elif draw < 0.2:
                    name = random.choice(list(BAD))
                    await self._requests.bad(name, self._bad_counters[name])
                elif draw < 0.35:
                    await self._abandon(subject, random, exact, 2.0)
                elif draw < 0.5:
                    await self._requests.good(kind, GOOD[kind](subject), _leaving(random, exact, 1.0))
                else:
                    manner = Manner(stall_s=random.uniform(0.2, 2) if draw < 0.65 else 0)
                    await self._requests.good(kind, GOOD[kind](subject), manner)

        async with self._round("a round with kills" if kills else "a calm round"):
            killing = [self._kill_until(ends, Random(self._random.random()))] if kills else []
            await asyncio.gather(self._callers(call), *killing)

    async def _beside_batch_work(self, share: float) -> None:
        """Calls, one after another, for as long as the batch work lasts."""

        def refused() -> int:
            return sum(count for (_, ending), count in self.ledger.endings.items() if ending == "overloaded")

        before, patient = refused(), replace(self._requests, timeout_s=3 * self._timeout_s)
        async with self._round("calls beside batch work and stalled clients"):
            async with stalling(self._pid, self._requests.port, round(30 * share)):
                kinds = batch_work(self._subjects[0], share).items()
                work = asyncio.gather(*(patient.good(kind, case, Manner()) for kind, cases in kinds for case in cases))
                while not work.done():
                    await hold_session(self._endpoint, self.ledger, self._subjects[1], None)
                    await asyncio.wait([work], timeout=2)
                await work
                if not await self._probe.healthy():
                    self.ledger.fault(Check.GOOD, "not healthy beside stalled clients")
            await check_foreign_input(self._endpoint.url, self.ledger)
        if refused() > before:
            self.ledger.fault(Check.QUEUED, f"{refused() - before} requests or turns were refused")

    async def _abandon(self, subject: Subject, random: Random, exact: bool, longest_s: float) -> None:
        manner = _leaving(random, exact, longest_s)
        stream = manner.leaves_after_bytes is not None or random.random() < 0.5
        await self._requests.good("endless", endless(subject, random, stream), manner)

    async def _kill_until(self, ends: float, random: Random) -> None:
        """At least once, and again while there is time for a restart."""
        while True:
            began = time.monotonic()
            await asyncio.sleep(random.uniform(2, 8))
            await self._kill(random)
            if ends - time.monotonic() < time.monotonic() - began:
                return

    async def _kill(self, random: Random) -> None:
        workers = self._probe.workers()
        victim, self.ledger.down_until = random.choice(workers), math.inf
        victim.kill()
        self.kills += 1
        deadline = time.monotonic() + self._timeout_s
        # Until the server has reaped it, /health may not know.
        while victim.is_running() or len(self._probe.workers()) < len(workers) or not await self._probe.healthy():
            if time.monotonic() > deadline:
                self.ledger.fault(Check.HANG, f"not healthy {self._timeout_s:g} s after a kill")
                break
            await asyncio.sleep(0.1)
        self.ledger.down_until = time.monotonic()

    async def _roll_call(self) -> None:
        """One of each kind. It also replaces the media decoders that hang-ups have ended."""

        async def call(caller: int, random: Random) -> None:
            if caller == 0:
                await hold_session(self._endpoint, self.ledger, self._subject(caller, random), None)
                return
            for kind in list(reversed(GOOD))[caller - 1 :: _CALLERS - 1]:
                await self._requests.good(kind, GOOD[kind](self._subject(caller, random)), Manner())

        async with self._round("one of each kind"):
            await self._callers(call)

    async def _compare_memory(self, aborts: int) -> None:
        """Nothing is subtracted for the prefix cache: it is full when the server counts as warm."""

        async def fill(caller: int, random: Random) -> None:
            await self._requests.good("filler", fresh_prompt(random, KV_TOKENS // _CALLERS, max_tokens=1), Manner())

        async def abort(caller: int, random: Random) -> None:
            for _ in range(math.ceil(min(_ROUND_ABORTS, aborts - self.aborts) / _CALLERS)):
                await self._abandon(self._subject(caller, random), random, False, 0.3)

        async with self._round("filling the cache"):
            await self._callers(fill)
        await self._roll_call()
        workers, files, before = self._probe.workers(), self._probe.files(), await self._probe.ended()
        warm = self.memory["warm"] = await self._resident()
        while (so_far := self.aborts) < aborts:
            async with self._round("aborts"):
                await self._callers(abort)
            self.aborts = (await self._probe.ended() - before)["aborted"]
            if self.aborts == so_far and self.ledger.faults[Check.COUNTED]:
                break
        await self._roll_call()
        after = self.memory[f"after {self.aborts} aborts"] = await self._resident()
        if self._probe.workers() != workers:
            self.ledger.fault(Check.MEMORY, "a worker was replaced during the aborts")
        if (more := self._probe.files() - files) > _SPARE_FILES:
            self.ledger.fault(Check.RELEASED, f"{more} more files are open after the aborts")
        if (growth := after.total() / warm.total() - 1) > _GROWTH:
            self.ledger.fault(Check.MEMORY, f"it grew by {growth:.1%}")

    async def _resident(self) -> Counter[str]:
        await asyncio.sleep(IDLE_S + 1)
        return self._probe.resident()


def _leaving(random: Random, after_first_byte: bool, longest_s: float) -> Manner:
    resets, draw = random.random() < 0.5, random.random()
    if after_first_byte or draw < 0.5:
        return Manner(leaves_after_bytes=round(2 ** random.uniform(0, 11)), resets=resets)
    if draw < 0.9:
        return Manner(leaves_after_s=longest_s * random.random() ** 2, resets=resets)
    return Manner(uploads=random.random(), resets=resets)
