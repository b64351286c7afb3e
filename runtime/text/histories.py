"""Rewrites a conversation for a chat template that would refuse it, or leave some of it out. No text is lost."""

import json
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from itertools import takewhile
from typing import Any

Message = Mapping[str, Any]  # A role and a content, and for tools whatever else transformers' templates read.


class Rewrite(Enum):
    """A change to a conversation. Those that a template needs are made in this order."""

    TOOLS_AS_TEXT = auto()
    LATER_SYSTEM_AS_USER = auto()
    JOIN_RUNS = auto()
    SYSTEM_IN_FIRST_QUESTION = auto()
    SYSTEM_IN_LAST_QUESTION = auto()
    ONE_CALL_A_TURN = auto()
    TEXT_BEFORE_CALLS = auto()
    ALTERNATE = auto()


def rewritten(messages: Sequence[Message], rewrites: Collection[Rewrite]) -> list[Message]:
    """Return the conversation with these changes made. It takes time in proportion to its length."""
    steps = {
        Rewrite.TOOLS_AS_TEXT: _tools_as_text,
        Rewrite.LATER_SYSTEM_AS_USER: _later_system_as_user,
        Rewrite.JOIN_RUNS: _join_runs,
        Rewrite.SYSTEM_IN_FIRST_QUESTION: _system_in_first_question,
        Rewrite.SYSTEM_IN_LAST_QUESTION: _system_in_last_question,
        Rewrite.ONE_CALL_A_TURN: _one_call_a_turn,
        Rewrite.TEXT_BEFORE_CALLS: _text_before_calls,
        Rewrite.ALTERNATE: _alternate,
    }
    turns = list(messages)
    for rewrite in Rewrite:
        if rewrite in rewrites:
            turns = steps[rewrite](turns)
    return turns


def _joined(run: Sequence[Message]) -> Message:
    return {**run[-1], "content": "\n\n".join(each["content"] for each in run)}


def _join_runs(messages: list[Message]) -> list[Message]:
    """Make each run of one role a single message. Tool calls and their results stay apart."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and message["role"] == runs[-1][-1]["role"] != "tool" and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) for run in runs]


def _tools_as_text(messages: list[Message]) -> list[Message]:
    """Write each call as JSON in the assistant's text, and give its result to the user to say."""
    turns: list[Message] = []
    for message in messages:
        calls = [each.get("function", each) for each in message.get("tool_calls") or ()]
        lines = [message["content"], *(json.dumps(each, ensure_ascii=False, default=str) for each in calls)]
        role = "user" if message["role"] == "tool" else message["role"]
        is_plain = role == message["role"] and "tool_calls" not in message
        turns.append(message if is_plain else {"role": role, "content": "\n".join(filter(None, lines))})
    return turns if turns == messages else _join_runs(turns)


def _later_system_as_user(messages: list[Message]) -> list[Message]:
    """Join the system messages that open the chat, and give the others to the user to say where they stand."""
    if all(each["role"] != "system" for each in messages[1:]):
        return messages
    opening = list(takewhile(lambda each: each["role"] == "system", messages))
    rest = [{**each, "role": "user"} if each["role"] == "system" else each for each in messages[len(opening) :]]
    return _join_runs([*opening, *rest])


def _system_in_first_question(messages: list[Message]) -> list[Message]:
    """Open the user's first turn with the system prompt. It is a turn of its own if the user does not speak first."""
    system, *rest = messages
    if system["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        return [_joined([system, rest[0]]), *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def _system_in_last_question(messages: list[Message]) -> list[Message]:
    """Open the user's last turn with the system prompt, which is where Mistral's newer models were taught it."""
    questions = [number for number, each in enumerate(messages) if each["role"] == "user"]
    if messages[0]["role"] != "system" or not questions:
        return _system_in_first_question(messages)
    last = questions[-1]
    return [*messages[1:last], _joined([messages[0], messages[last]]), *messages[last + 1 :]]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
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
        places = {str(call.get("id")): number for number, call in enumerate(calls)}
        answers: list[list[Message]] = [[] for _ in calls]
        for number, result in enumerate(results):
            in_order = min(number, len(calls) - 1)
            has_id = len(places) == len(calls) and "tool_call_id" in result
            answers[places.get(str(result["tool_call_id"]), in_order) if has_id else in_order].append(result)
        for number, call in enumerate(calls):
            turn = {"role": message["role"], "content": ""} if number else message
            turns += [{**turn, "tool_calls": [call]}, *answers[number]]
    return turns


def _text_before_calls(messages: list[Message]) -> list[Message]:
    """Give the text that comes with tool calls a turn of its own, before them."""
    turns: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            turns.append({"role": message["role"], "content": message["content"]})
            if message["tool_calls"]:
                turns.append({**message, "content": ""})
        else:
            turns.append(message)
    return turns


def _alternate(messages: list[Message]) -> list[Message]:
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
