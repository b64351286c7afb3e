"""Prompt formats by FastChat's names, which BitDelta's `supported_models.json` uses, as chat templates."""

from typing import NamedTuple

from runtime.system.files import BadFile


class PromptFormat(NamedTuple):
    """The text around each role's message, for which `{}` stands."""

    marks: tuple[str, ...]  # A name that holds one of these, in any case, is this format's.
    system: str
    user: str
    assistant: str
    generation_prompt: str
    stop: str
    no_system: str = ""

    @property
    def chat_template(self) -> str:
        def written(text: str, content: str = "") -> str:
            return "{{ " + f" + {content} + ".join(map(repr, text.split("{}"))) + " }}"

        return (
            "{{ bos_token }}{% if messages[0].role == 'system' and messages[0].content %}"
            + written(self.system, "messages[0].content")
            + f"{{% else %}}{written(self.no_system)}{{% endif %}}"
            + f"{{% for m in messages %}}{{% if m.role == 'assistant' %}}{written(self.assistant, 'm.content')}"
            + f"{{% elif m.role != 'system' or not loop.first %}}{written(self.user, 'm.content')}{{% endif %}}"
            + f"{{% endfor %}}{written(self.generation_prompt)}"
        )


def _uniform(marks: tuple[str, ...], header: str, stop: str, after: str = "", has_system: bool = True) -> PromptFormat:
    """Return a format whose every turn is `header`, with the role in place of ROLE, then the text and `stop`."""
    turn = header + "{}" + stop + after
    system, user, reply = (turn.replace("ROLE", role) for role in ("system", "user", "assistant"))
    no_system = system.format("") if has_system else ""
    return PromptFormat(marks, system, user, reply, header.replace("ROLE", "assistant"), stop, no_system)


_END, _USER, _ASSISTANT = "<|end_of_turn|>", "GPT4 Correct User: {}", "GPT4 Correct Assistant:"  # OpenChat's.
_SYSTEM = "[INST] <<SYS>>\n{}\n<</SYS>>\n\n"  # Llama 2's.
FORMATS = [  # The first that fits is taken, and many fine-tunes have their base's name in their own.
    _uniform(("chatml", "openorca", "dolphin", "hermes", "qwen"), "<|im_start|>ROLE\n", "<|im_end|>", "\n"),
    _uniform(("zephyr", "tinyllama"), "<|ROLE|>\n", "</s>", "\n"),
    _uniform(("llama-3",), "<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", has_system=False),
    PromptFormat(("openchat", "starling"), "{}" + _END, _USER + _END, _ASSISTANT + " {}" + _END, _ASSISTANT, _END),
    PromptFormat(("vicuna",), "{} ", "USER: {} ", "ASSISTANT: {}</s>", "ASSISTANT:", "</s>", " "),
    PromptFormat(("llama-2",), _SYSTEM, "{} ", "[/INST] {} </s><s>[INST] ", "[/INST]", "</s>", "[INST] "),
    PromptFormat(("mistral", "mixtral"), "[INST] {}\n", "{} ", "[/INST] {}</s>[INST] ", "[/INST]", "</s>", "[INST] "),
]


def find_format(name: str) -> PromptFormat:
    for each in FORMATS:
        if any(mark in name.lower() for mark in each.marks):
            return each
    known = ", ".join(each.marks[0] for each in FORMATS)
    raise BadFile(f"There is no conv_template {name!r}. Give one of {known}, or none for the tokenizer's own.")
