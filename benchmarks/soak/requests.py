"""Sends one HTTP request, and enters how it ended in the ledger."""

import asyncio
import time
from dataclasses import dataclass, field

from benchmarks.soak.cases import BAD, CHAT, Case
from benchmarks.soak.client import Exchange, Manner, post
from benchmarks.soak.ledger import UNCOUNTED, Check, Ledger
from benchmarks.soak.replies import read


@dataclass
class Requests:
    port: int
    ledger: Ledger
    timeout_s: float
    _ids: set[str] = field(default_factory=set)

    async def bad(self, name: str, counter: str) -> None:
        began = time.monotonic()
        if (exchange := await self._post("bad", BAD[name], Manner())) is None:
            return
        if await self._turned_away("bad", exchange, began):
            return
        if not (exchange.status in (400, 413) and exchange.complete and b'"invalid_request_error"' in exchange.body):
            self.ledger.fault(Check.BAD, f"{name}: {_shown(exchange)}")
        self.ledger.record("bad", "refused", [counter])

    async def good(self, kind: str, case: Case, manner: Manner) -> None:
        began, ledger = time.monotonic(), self.ledger
        if (exchange := await self._post(kind, case, manner)) is None or await self._turned_away(kind, exchange, began):
            return
        finished = exchange.status == 200 and self._check_reply(kind, case, exchange)
        if finished:
            ledger.record(kind, "finished", ["success"])
        elif exchange.left:
            counters = {"aborted"}
            if case.expected:
                counters.add("success")
            if not exchange.status:  # It may have gone before the server looked at it.
                counters |= {UNCOUNTED, "overloaded"}
            ledger.record(kind, "left", counters | ({"error"} if ledger.outage_since(began) else set()))
        else:
            if exchange.status != 200 or not ledger.outage_since(began):
                ledger.fault(Check.GOOD, f"{kind}: {_shown(exchange)}")
            ledger.record(kind, "failed", ["error"])

    async def _post(self, kind: str, case: Case, manner: Manner) -> Exchange | None:
        try:
            async with asyncio.timeout(self.timeout_s):
                return await post(self.port, case.route, case.body, case.content_type, manner)
        except TimeoutError:
            self.ledger.fault(Check.HANG, f"{kind}: no end within {self.timeout_s:g} s")
            self.ledger.record(kind, "hung", ["aborted", "success", UNCOUNTED])
            return None

    async def _turned_away(self, kind: str, exchange: Exchange, began: float) -> bool:
        """Whether the server had a right to say "later", and did."""
        if "retry-after" not in exchange.headers:
            return False
        if exchange.status == 429:
            self.ledger.record(kind, "overloaded", ["overloaded"])
        elif exchange.status == 503 and self.ledger.outage_since(began):
            self.ledger.record(kind, "failed", ["error"])
        else:
            return False
        await asyncio.sleep(float(exchange.headers["retry-after"]))
        return True

    def _check_reply(self, kind: str, case: Case, exchange: Exchange) -> bool:
        """Whether it ended as a finished one does."""
        try:
            output = read(exchange)
        except (ValueError, LookupError) as error:
            self.ledger.fault(Check.ONCE, f"{kind}: {error!r} in {_shown(exchange)}")
            return False
        finish = ["finish_reason", "done"] if case.route == CHAT else ["done"]
        failure = [] if exchange.headers["content-type"].startswith("audio/") else ["error"]  # Raw audio is cut.
        unread = exchange.left and output.marks == finish[: len(output.marks)]
        if exchange.garbled or not (unread or output.marks in (finish, failure)):
            self.ledger.fault(Check.ONCE, f"{kind}: ended with {output.marks}: {_shown(exchange)}")
        if len(output.ids) > 1 or output.ids & self._ids:
            self.ledger.fault(Check.CROSSED, f"{kind}: the ids {output.ids} are not its own alone")
        self._ids |= output.ids
        finished = "done" in output.marks
        if case.expected and (fault := case.expected.fault(output, finished)):
            self.ledger.fault(fault[0], f"{kind}: {fault[1]}")
        return finished


def _shown(exchange: Exchange) -> str:
    return f"HTTP {exchange.status}, ending {bytes(exchange.body[-200:])!r}"
