"""Renders a conversation as a prompt, and truncates it to fit the context window."""

import math
from dataclasses import replace

from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import context_length_error
from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import ChatInput, ChatMessage
from omnirt.protocol.stage import StageRequest
from omnirt.server.realtime.config import RetentionRatio, SessionConfig
from omnirt.server.realtime.conversation import ConversationHistory, ConversationItem, to_chat_messages

_PROMPT_SHARE = 0.75  # of a context; the rest is left for the response


class ContextWindow:
    """When the conversation outgrows the window, its oldest turns are removed until `retention_ratio` of it is left.

    Each truncation costs a full prefill. Between two of them, each prompt extends the last and hits the prefix cache.
    """

    def __init__(self, engine: Engine, config: SessionConfig) -> None:
        self._engine, self._config = engine, config
        self._options = config.chat_options()
        self._chat: ChatInput | None = None  # the validated options
        self._context_tokens = engine.info.session_context
        self._max_prompt_tokens = int(_PROMPT_SHARE * self._context_tokens)
        self._retention = config.truncation if isinstance(config.truncation, RetentionRatio) else RetentionRatio()
        default_tokens = int(_PROMPT_SHARE * engine.info.session_kv_tokens)
        self._max_history_tokens = self._retention.token_limits.post_instructions or default_tokens

    def needs_truncation(self, tokens: float) -> bool:
        return self._config.truncation != "disabled" and tokens > min(self._max_history_tokens, self._max_prompt_tokens)

    async def build_requests(
        self, items: list[ConversationItem], history: ConversationHistory | None = None, spare: int = 0
    ) -> list[StageRequest]:
        """Render `items`. If they are `history`'s, truncate it so that `spare` more tokens would still fit."""
        stage_requests = await self._render(items)
        if history and self.needs_truncation(_prompt_tokens(stage_requests) + spare):
            pinned = items[: history.num_pinned]
            pinned_tokens = _prompt_tokens(await self._render(pinned))
            window = min(self._max_history_tokens, self._max_prompt_tokens - pinned_tokens)
            if _prompt_tokens(stage_requests) + spare > pinned_tokens + window:
                target = pinned_tokens + self._retention.retention_ratio * window
                first = await self._find_first_retained(pinned, items, target)
                stage_requests = await self._render(pinned + items[first:])
                if _prompt_tokens(stage_requests) < self._context_tokens:  # A request that fails must lose no item.
                    history.remove(items[len(pinned) : first])
        if stage_requests is None or _prompt_tokens(stage_requests) >= self._context_tokens:
            raise context_length_error(
                f"the instructions and the turns that cannot be truncated do not fit in {self._context_tokens} tokens"
            )
        return stage_requests

    async def prepare_prefill(
        self, items: list[ConversationItem], history: ConversationHistory, spare: int
    ) -> list[StageRequest]:
        """Like `build_requests`, but for one token and without the speech stages.

        The voice stays in the options, since it may be part of the prompt.
        """
        self._options = replace(self._options, sampling={"max_tokens": 1})
        stage_requests = await self.build_requests(items, history, spare)
        return [request for request in stage_requests if request.stage <= self._engine.info.tasks["chat"]]

    async def _find_first_retained(
        self, pinned: list[ConversationItem], items: list[ConversationItem], tokens: float
    ) -> int:
        """Find the earliest user turn from which the items fit in `tokens`, or else the last user turn."""
        starts = [index for index, item in enumerate(items) if item.role == "user"] or [len(pinned)]
        low, high = 0, len(starts) - 1
        while low < high:
            middle = (low + high) // 2
            if _prompt_tokens(await self._render(pinned + items[starts[middle] :])) <= tokens:
                high = middle
            else:
                low = middle + 1
        return starts[low]

    async def _render(self, items: list[ConversationItem]) -> list[StageRequest] | None:
        """Return None if the prompt exceeds the context."""
        messages = to_chat_messages(items)
        if text := self._config.instructions:
            system_parts = messages.pop(0).parts if messages and messages[0].role == "system" else []
            messages.insert(0, ChatMessage("system", [text, *system_parts]))
        if not any(message.role == "user" for message in messages):  # Many templates reject a chat without a user.
            messages.insert(bool(messages) and messages[0].role == "system", ChatMessage("user", [""]))
        if self._chat is None:
            self._chat = await self._engine.validate_chat(self._options)
        try:
            return await self._engine.render_chat(replace(self._chat, messages=messages))
        except InvalidRequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return None


def _prompt_tokens(stage_requests: list[StageRequest] | None) -> float:
    return max(request.min_prompt_tokens for request in stage_requests) if stage_requests else math.inf
