"""The grammar that a request's tools and response format ask for."""

from collections.abc import Mapping, Sequence

from runtime.scheduler.request import Prompt
from runtime.server.chat_prompt import NO_PARAMETERS
from runtime.server.constraints.grammar import Grammar, Rules
from runtime.server.constraints.schemas import ANY_OBJECT, Schema, enforceable, schema_rule
from runtime.server.errors import ApiError
from runtime.server.model import ServedModel
from runtime.server.protocol import ChatRequest, SamplingRequest, Tool, ToolChoice


def response_schema(request: SamplingRequest) -> Schema | None:
    return enforceable(Schema(*request.response_schema)) if request.response_schema else None


def argument_schemas(tools: Sequence[Tool], choice: ToolChoice) -> dict[str, Schema]:
    """Check all the tools, and return what can be enforced of the arguments of each one that may be called."""
    schemas, seen = {}, set()
    for tool in tools if choice.names else ():
        if tool.name in seen:
            raise ApiError(f"Two tools are named {tool.name!r}. Rename one.", f"{tool.param}.name")
        seen.add(tool.name)
        param = f"{tool.param}.{tool.schema_field}"
        schema = tool.parameters or NO_PARAMETERS | {"additionalProperties": False}
        if schema.get("type", "object") != "object":
            raise ApiError(f'{param} must have the type "object".', param)
        if tool.name in choice.names:
            schemas[tool.name] = enforceable(Schema({**schema, "type": "object"}, param, tool.strict))
    if (choice.required and not choice.names) or set(choice.names) - seen:
        raise ApiError("tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
    return schemas


def answer_grammar(
    model: ServedModel, request: SamplingRequest, prompt: Prompt, content: Schema | None, calls: Mapping[str, Schema]
) -> Grammar | None:
    """Return the grammar of what follows any thought: calls with these arguments, or content that keeps to a schema."""
    if not (content or calls):
        return None
    if request.ignore_eos or not model.prompts.settings.stop_tokens:
        raise ApiError("Tools and response_format need a stop token to end on. Leave them out, or ignore_eos.")
    thoughts = model.prompts.thoughts_after(prompt)
    headers = thoughts.answer_headers if thoughts else ()

    def compiled(schemas: Mapping[str, Schema]) -> Grammar:
        rules = Rules(model.vocabulary, follows_thought=model.prompts.may_think(prompt))
        otherwise = rules.add(schema_rule(content)) if content else ""
        if not (schemas and isinstance(request, ChatRequest)):
            return rules.compile(f"{rules.terms(headers[0]) if headers else rules.lead} {otherwise}")
        form, (_, required, parallel) = model.need_call_format(), request.tool_choice
        arguments = {name: form.syntax.rule(rules, schema) for name, schema in schemas.items()}
        return rules.compile(form.grammar(rules, arguments, parallel, None if required else otherwise))

    try:
        return compiled(calls)
    except ApiError:  # The schemas may be too complex together. Enforce only the strict ones.
        if all(schema.is_strict for schema in calls.values()):
            raise
        return compiled({name: schema if schema.is_strict else ANY_OBJECT for name, schema in calls.items()})
