"""Turns a `ChatRequest` into what a chat template reads, and so into a prompt."""

from dataclasses import replace

from runtime.constraints.tools import template_messages, template_tool
from runtime.engine.prompts import Prompts
from runtime.server.model import ServedModel
from runtime.server.protocol import ChatRequest
from runtime.text.template import Message, Tools
from runtime.text.thoughts import Thinking


def thinking_of(model: ServedModel, request: ChatRequest) -> Thinking:
    """Return the request's settings over the server's. A template's own switch in its variables counts as well."""
    switch = request.chat_template_kwargs.get("enable_thinking", request.chat_template_kwargs.get("thinking"))
    asked = replace(request.thinking, enabled=switch) if isinstance(switch, bool) else request.thinking
    return asked.with_defaults(model.thinking)


def template_inputs(model: ServedModel, request: ChatRequest, prompts: Prompts) -> tuple[Prompts, list[Message], Tools]:
    """Return the prompts with the request's variables, and its messages and tools."""
    messages, names = template_messages(request.messages), request.tool_choice.names
    if names or any(message.tool_calls for message in request.messages):
        model.grammars.need_call_format()  # Without one, the template would drop earlier calls without a word.
    variables = thinking_of(model, request).template_variables | {**request.chat_template_kwargs}
    return prompts.with_variables(variables), messages, [*map(template_tool, request.tools)] if names else None
