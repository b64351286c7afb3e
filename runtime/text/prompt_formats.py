"""Prompt formats by FastChat's names, which BitDelta's `supported_models.json` uses, as chat templates."""

from typing import NamedTuple

from runtime.system.files import BadFile


class Format(NamedTuple):
    """In each text, `{}` stands for a message."""

    marks: tuple[str, ...]  # A name that holds one of these, in any case, is this format's.
    system: str
    user: str
    assistant: str
    cue: str  # What a reply follows.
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
            + f"{{% endfor %}}{written(self.cue)}"
        )


def _alike(marks: tuple[str, ...], turn: str, stop: str, after: str = "", always_system: bool = True) -> Format:
    """One in which every role's turn is `turn`, with its name in the place of ROLE, then the text and `stop`."""
    system, user, assistant = (
        turn.replace("ROLE", each) + "{}" + stop + after for each in ("system", "user", "assistant")
    )
    return Format(marks, system, user, assistant, assistant.partition("{}")[0], stop, system.format("") * always_system)


_END, _ASKER, _ANSWERER = "<|end_of_turn|>", "GPT4 Correct User", "GPT4 Correct Assistant"
FORMATS = [  # The first that fits is taken, and many fine-tunes have their base's name in their own.
    _alike(("chatml", "openorca", "dolphin", "hermes", "qwen"), "<|im_start|>ROLE\n", "<|im_end|>", "\n"),
    _alike(("zephyr", "tinyllama"), "<|ROLE|>\n", "</s>", "\n"),
    _alike(("llama-3",), "<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", always_system=False),
    Format(
        ("openchat", "starling"), "{}" + _END, _ASKER + ": {}" + _END, _ANSWERER + ": {}" + _END, _ANSWERER + ":", _END
    ),
    Format(("vicuna",), "{} ", "USER: {} ", "ASSISTANT: {}</s>", "ASSISTANT:", "</s>", " "),
    Format(
        ("llama-2",),
        "[INST] <<SYS>>\n{}\n<</SYS>>\n\n",
        "{} ",
        "[/INST] {} </s><s>[INST] ",
        "[/INST]",
        "</s>",
        "[INST] ",
    ),
    Format(("mistral", "mixtral"), "[INST] {}\n", "{} ", "[/INST] {}</s>[INST] ", "[/INST]", "</s>", "[INST] "),
]


def find_format(name: str) -> Format:
    if found := next((each for each in FORMATS if any(mark in name.lower() for mark in each.marks)), None):
        return found
    known = ", ".join(each.marks[0] for each in FORMATS)
    raise BadFile(f"There is no conv_template {name!r}. Give one of {known}, or none for the tokenizer's own.")
