"""The prompt for a conversation, and the policy by which its history slides."""

import math
from dataclasses import replace

from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import context_length_error
from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import ChatInput, ChatMessage, ChatOptions
from omnirt.protocol.stage import StageRequest
from omnirt.server.realtime.items import History, Item, turns_of
from omnirt.server.realtime.settings import Retention, Settings

_PROMPT_SHARE = 0.75  # of a context; the rest is left to the answer


class Window:
    """When the history outgrows the window, its oldest turns go until a set share of it is left. Every slide costs a
    prefill, and between two slides each prompt begins with the one before, whose KV is found again."""

    def __init__(self, engine: Engine, settings: Settings, options: ChatOptions | None = None) -> None:
        self._engine, self._settings = engine, settings
        self._options = options or settings.chat_options()
        self._chat: ChatInput | None = None  # the validated options
        self._context = engine.info.session_context
        self._most = int(_PROMPT_SHARE * self._context)
        self._policy = settings.truncation if isinstance(settings.truncation, Retention) else Retention()
        self._tokens = self._policy.token_limits.post_instructions or int(_PROMPT_SHARE * engine.info.session_kv_tokens)

    def may_slide(self, rows: float) -> bool:
        return self._settings.truncation != "disabled" and rows > min(self._tokens, self._most)

    async def route(self, items: list[Item], history: History | None = None, spare: int = 0) -> list[StageRequest]:
        """With `history`, whose items these are, it slides until `spare` more tokens would still fit."""
        stage_requests = await self._render(items)
        if history and self.may_slide(_rows(stage_requests) + spare):
            pinned = items[: history.pinned]
            fixed = _rows(await self._render(pinned))
            window = min(self._tokens, self._most - fixed)
            if _rows(stage_requests) + spare > fixed + window:
                first = await self._first_kept(pinned, items, fixed + self._policy.retention_ratio * window)
                stage_requests = await self._render(pinned + items[first:])
                if _rows(stage_requests) < self._context:  # Else the client has an error to mend, and nothing is lost.
                    history.forget(items[len(pinned) : first])
        if stage_requests is None or _rows(stage_requests) >= self._context:
            raise context_length_error(
                f"the instructions and the turns that must stay do not fit in {self._context} tokens"
            )
        return stage_requests

    async def _first_kept(self, pinned: list[Item], items: list[Item], rows: float) -> int:
        """The earliest user turn from which on the items fit; the last one if none does."""
        starts = [at for at, item in enumerate(items) if item.role == "user"] or [len(pinned)]
        low, high = 0, len(starts) - 1
        while low < high:
            middle = (low + high) // 2
            if _rows(await self._render(pinned + items[starts[middle] :])) <= rows:
                high = middle
            else:
                low = middle + 1
        return starts[low]

    async def _render(self, items: list[Item]) -> list[StageRequest] | None:
        turns = turns_of(items)
        if text := self._settings.instructions:
            joined = turns.pop(0).parts if turns and turns[0].role == "system" else []
            turns.insert(0, ChatMessage("system", [text, *joined]))
        if not any(turn.role == "user" for turn in turns):  # A greeting; many templates refuse a chat without a user.
            turns.insert(bool(turns) and turns[0].role == "system", ChatMessage("user", [""]))
        if self._chat is None:
            self._chat = await self._engine.validate_chat(self._options)
        try:
            return await self._engine.render_chat(replace(self._chat, messages=turns))
        except InvalidRequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return None


class _Priming(Window):
    async def route(self, items: list[Item], history: History | None = None, spare: int = 0) -> list[StageRequest]:
        """The voice may be part of the prompt, so it is rendered with one, and the stages that speak are left out."""
        stage_requests = await super().route(items, history, spare)
        return [hop for hop in stage_requests if hop.stage <= self._engine.info.tasks["chat"]]


def priming(engine: Engine, settings: Settings) -> Window:
    """The same prompt, with an answer of one silent token."""
    return _Priming(engine, settings, replace(settings.chat_options(), sampling={"max_tokens": 1}))


def _rows(stage_requests: list[StageRequest] | None) -> float:
    return max(hop.min_prompt_tokens for hop in stage_requests) if stage_requests else math.inf
