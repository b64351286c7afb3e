"""Rewrites a conversation for a chat template that would refuse it, or leave some of it out. No text is lost."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

Message = Mapping[str, Any]  # A role and a content, and for tools whatever else transformers' templates read.
Rewrite = Callable[[list[Message]], list[Message]]


class CallWording(NamedTuple):
    """How a model writes tool calls, if its template tells it so in words and cannot write earlier calls itself."""

    opening: str
    between: str
    closing: str

    def in_content(self, message: Message) -> Message:
        if not (calls := [each.get("function", each) for each in message.get("tool_calls") or ()]):
            return message
        objects = ({key: each.get(key) for key in ("name", "arguments")} for each in calls)
        written = self.between.join(json.dumps(each, ensure_ascii=False, default=str) for each in objects)
        lines = [message["content"], f"{self.opening}{written}{self.closing}"]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**others, "content": "\n".join(filter(None, lines))}


CALL_WORDINGS = {  # By what the template says.
    "within <tool_call></tool_call>": CallWording("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
    "<|tool_call|> followed by a JSON list": CallWording("<|tool_call|>[", ", ", "]"),  # Granite 3's.
}


def _joined(run: Sequence[Message]) -> Message:
    return {**run[-1], "content": "\n\n".join(each["content"] for each in run)}


def join_runs(messages: list[Message]) -> list[Message]:
    """Make each run of one role a single message. Tool calls and their results stay apart."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and message["role"] == runs[-1][-1]["role"] != "tool" and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) for run in runs]


def tools_as_text(messages: list[Message]) -> list[Message]:
    """Write each call as JSON in the assistant's text, and give its result to the user to say."""
    turns: list[Message] = []
    for message in messages:
        calls = [each.get("function", each) for each in message.get("tool_calls") or ()]
        lines = [message["content"], *(json.dumps(each, ensure_ascii=False, default=str) for each in calls)]
        role = "user" if message["role"] == "tool" else message["role"]
        is_plain = role == message["role"] and "tool_calls" not in message
        turns.append(message if is_plain else {"role": role, "content": "\n".join(filter(None, lines))})
    return turns if turns == messages else join_runs(turns)


def later_system_as_user(messages: list[Message]) -> list[Message]:
    """Join the system messages that open the chat, and give the others to the user to say where they stand."""
    if all(each["role"] != "system" for each in messages[1:]):
        return messages
    opening = list(takewhile(lambda each: each["role"] == "system", messages))
    rest = [{**each, "role": "user"} if each["role"] == "system" else each for each in messages[len(opening) :]]
    return join_runs([*opening, *rest])


def system_in_first_user_turn(messages: list[Message]) -> list[Message]:
    """Open the user's first turn with the system prompt. It is a turn of its own if the user does not speak first."""
    system, *rest = messages
    if system["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        return [_joined([system, rest[0]]), *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def system_in_last_user_turn(messages: list[Message]) -> list[Message]:
    """Open the user's last turn with the system prompt, which is where Mistral's newer models were taught it."""
    user_turns = [index for index, each in enumerate(messages) if each["role"] == "user"]
    if messages[0]["role"] != "system" or not user_turns:
        return system_in_first_user_turn(messages)
    last = user_turns[-1]
    return [*messages[1:last], _joined([messages[0], messages[last]]), *messages[last + 1 :]]


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Give each of a turn's calls a turn of its own, followed by its result."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if groups and message["role"] == "tool":
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    turns: list[Message] = []
    for message, results in groups:
        calls = message.get("tool_calls") or ()
        if len(calls) < 2:
            turns += [message, *results]
            continue
        index_of = {str(call.get("id")): index for index, call in enumerate(calls)}
        by_call: list[list[Message]] = [[] for _ in calls]
        for index, result in enumerate(results):
            in_order = min(index, len(calls) - 1)
            has_id = len(index_of) == len(calls) and "tool_call_id" in result
            by_call[index_of.get(str(result["tool_call_id"]), in_order) if has_id else in_order].append(result)
        for index, call in enumerate(calls):
            turn = {"role": message["role"], "content": ""} if index else message
            turns += [{**turn, "tool_calls": [call]}, *by_call[index]]
    return turns


def text_before_calls(messages: list[Message]) -> list[Message]:
    """Give the text that comes with tool calls a turn of its own, before them."""
    turns: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            turns += [{"role": message["role"], "content": message["content"]}, {**message, "content": ""}]
        else:
            turns.append(message)
    return turns


def alternate(messages: list[Message]) -> list[Message]:
    """Add empty turns, so that the user speaks first and the two take turns. Calls and results count as neither."""
    turns: list[Message] = []
    due = "user"
    for message in messages:
        role = message["role"]
        if role in ("user", "assistant"):
            if role != due:
                turns.append({"role": due, "content": ""})
            due = "assistant" if role == "user" or "tool_calls" in message else "user"
        turns.append(message)
    return turns


def fill_empty_replies(messages: list[Message]) -> list[Message]:
    """Make each reply that has neither text nor calls a single space."""
    turns: list[Message] = []
    for message in messages:
        is_empty = message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
        turns.append({**message, "content": " "} if is_empty else message)
    return turns


def rewritten(messages: Sequence[Message], rewrites: Collection[Rewrite]) -> list[Message]:
    """Return the conversation with these changes made, in a fixed order. It takes time in proportion to its length."""
    roles = tools_as_text, later_system_as_user, join_runs, system_in_first_user_turn, system_in_last_user_turn
    turns = list(messages)
    for rewrite in (*roles, one_call_a_turn, text_before_calls, alternate, fill_empty_replies):
        if rewrite in rewrites:
            turns = rewrite(turns)
    return turns
