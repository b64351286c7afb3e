"""`POST /generate` as BitDelta's demo has it: one chat goes to every tenant, and each frame holds all their texts."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from pydantic import BaseModel

from runtime.engine.engine import Engine
from runtime.engine.tenant_registry import Tenant
from runtime.scheduler.sampling import UNFILTERED
from runtime.server.answer import Answer, Choice, Json, choice_bytes
from runtime.server.budget import Hold
from runtime.server.errors import Refusal
from runtime.system.errors import IngotError

MOST_NEW_TOKENS = 4096  # Each frame repeats all the text so far.
_GREEDY = replace(UNFILTERED, temperature=0)
_END = "</s>"  # How the demo shows the token that ends a turn. Its page sends that back with the chat.


class Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class DemoRequest(NamedTuple):
    turns: Sequence[Turn]
    max_tokens: int


def failure_frame(refusal: Refusal) -> str:
    return f"{json.dumps(refusal.body)}\n\n"


def answer_all(engine: Engine, tenants: Sequence[Tenant], request: DemoRequest, scope: str, hold: Hold) -> Answer:
    turns, max_tokens = request
    if turns[-1].role != "user":
        raise Refusal("The last message must be the user's. Add one for the tenants to answer.")
    messages = [{"role": "system", "content": each.content} for each in turns if each.role == "system"][-1:]
    messages += [
        {"role": each.role, "content": each.content.removesuffix(_END if each.role == "assistant" else "")}
        for each in turns
        if each.role != "system"
    ]

    def choice(index: int, tenant: Tenant) -> Choice:
        try:
            prompt = engine.chat_prompt(tenant, messages)
            spelled = tenant.prompts.need_tokenizer().get_added_tokens_decoder()
            hold.add(choice_bytes(len(prompt.tokens)))
            reply = engine.reply(tenant, prompt, _GREEDY, max_tokens=max_tokens, spelled=spelled, scope=scope)
        except Refusal:
            raise
        except IngotError as error:
            raise type(error)(f"{tenant.name}: {error}") from None
        return _TenantChoice(index, reply)

    return _Frames([choice(*each) for each in enumerate(tenants)])


class _TenantChoice(Choice):
    def parts(self, piece: str) -> list[Json]:
        ending = self.reply.finish_reason
        return [{"index": self.index, "piece": piece + _END * (ending == "stop"), "is_last": bool(ending)}]


class _Frames(Answer):
    """Frame `n` has `n` tokens of each tenant, although their prompts end at different steps."""

    keep_alive = ""

    def __init__(self, choices: Sequence[Choice]) -> None:
        super().__init__(choices, is_streamed=True)
        self._unsent = [deque[Json]() for _ in choices]
        self._texts = {each.index: "" for each in choices}  # Of those that have not stopped.

    def written(self, part: Json) -> Iterator[str]:
        self._unsent[part["index"]].append(part)
        while self._texts and all(self._unsent[index] for index in self._texts):
            parts = [self._unsent[index].popleft() for index in self._texts]
            self._texts = {each["index"]: self._texts[each["index"]] + each["piece"] for each in parts}
            yield self._frame()
            for each in parts:
                if each["is_last"]:
                    del self._texts[each["index"]]

    def ending(self, refusal: Refusal | None) -> str:
        return failure_frame(refusal) if refusal else self._frame()

    def _frame(self) -> str:
        texts = [self._texts.get(each.index) for each in self.choices]
        pairs = [["", "stop"] if each is None else [each, "continue"] for each in texts]
        return json.dumps({"response": pairs}) + "\n\n"
