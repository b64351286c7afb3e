"""What each of a page's controls does to the workspace."""

import base64
from collections.abc import Callable
from functools import partial

from pydantic import BaseModel

from runtime import IngotError
from runtime.format.builds import export, flags
from runtime.system.files import decode_text
from ui.terminal import inventory
from ui.web import settings
from ui.web.messages import Attachment
from ui.web.open_chat import OpenChat
from ui.web.workspace import Workspace

BUILD_LABELS = {
    "model": "Model to build",
    "backend": "Backend",
    "target": "Target",
    "quantization": "Weights",
    "precision": "Precision",
}


class Action(BaseModel):
    id: str  # A page sends it again until it has had an answer.
    kind: str
    name: str = ""  # Of a field, a chat or a file.
    value: str = ""
    was: str = ""  # A field's value before.


class Visit:
    """One request of a page. `chat` is the one that the page shows, which an action may change."""

    def __init__(self, workspace: Workspace, chat: OpenChat) -> None:
        self._workspace, self.chat = workspace, chat
        self.notice = ""

    def apply(self, action: Action) -> None:
        workspace, chat, name, value = self._workspace, self.chat, action.name, action.value
        handlers: dict[str, Callable[[], object]] = {
            "set": lambda: self._set(name, value, action.was),
            "send": chat.send,
            "stop": chat.stop,
            "retry": chat.retry,
            "load": chat.load,
            "edit": lambda: chat.edit(int(value) if value.isdecimal() else None),
            "attach": lambda: self._attach(name, value),
            "detach": lambda: chat.change_files(
                lambda files: [each for at, each in enumerate(files) if str(at) != value]
            ),
            "reset": self._reset_sampling,
            "new": self._new,
            "open": lambda: self._show(workspace.open_chat(name, chat)),
            "rename": lambda: workspace.rename_chat(name, value),
            "delete": lambda: self._delete(name),
            "compare": workspace.comparison.start,
            "stop-comparing": workspace.comparison.stop,
            "build": self._build,
            "dismiss": lambda: workspace.builds.dismiss(value),
            "pick": lambda: chat.pick(model=value),
            "remove": lambda: self._remove_build(value),
        }
        handlers.get(action.kind, lambda: None)()

    def _set(self, name: str, value: str, was: str = "") -> None:
        chat, workspace = self.chat, self._workspace
        tab, _, field = name.partition(".")
        if tab == "compare":
            workspace.comparison.fields[field] = value
        elif tab == "build":
            workspace.build_form[field] = value
        elif name in ("draft", "edited"):
            chat.type(name, value, was)
        elif name in ("model", "device", "quantization"):
            chat.pick(**{name: value})
            if name == "device" and chat.choice.device != value:
                self.notice = f"This build runs on {chat.choice.device}. For another device, pick the model itself."
        elif name == "temporary":
            self._set_temporary(bool(value))
        elif name == "system":
            chat.set_system(value)
        elif name in settings.NAMES:
            chat.settings = chat.settings | {name: value}
        if name in ("system", *settings.NAMES) and not chat.is_temporary:
            workspace.memory.settings = chat.settings | {"system": chat.typed_system}

    def _reset_sampling(self) -> None:
        for name in settings.SLIDERS:
            self._set(name, "")

    def _set_temporary(self, is_on: bool) -> None:
        if is_on and self.chat.session.turns and not self.chat.is_temporary:  # A chat that is saved stays so.
            self._new()
        self.chat.is_temporary = is_on
        self.chat.keep()

    def _attach(self, name: str, encoded: str) -> None:
        name = " ".join(name.split())[:200] or "file"
        try:
            text = decode_text(base64.b64decode(encoded), name)
        except (IngotError, ValueError):
            raise IngotError(
                f"{name} is not UTF-8 text. Attach a plain text file, or save this one as UTF-8."
            ) from None
        self.chat.change_files(lambda files: [*files, Attachment(name, text)])

    def _new(self) -> None:
        chat = self._workspace.new_chat(self.chat)
        chat.is_temporary = self.chat.is_temporary
        self._show(chat)

    def _show(self, chat: OpenChat) -> None:
        """Leave the chat for another. Its reply goes on, unless it is temporary, which the page has asked about."""
        if chat is not self.chat:
            self.chat.keep()
            if self.chat.is_temporary:
                self._workspace.close_chat(self.chat)
        self.chat = chat

    def _delete(self, name: str) -> None:
        self._workspace.delete_chat(name)
        if self.chat.is_deleted:
            self._new()

    def _build(self) -> None:
        workspace = self._workspace
        options = {name: workspace.build_form.get(name, "").strip() or None for name in BUILD_LABELS}
        if not (model := options.pop("model")):
            raise IngotError(f"“{BUILD_LABELS['model']}” is empty. Give a name, a Hugging Face id or a path.")
        build = partial(export, model, flags(options | {"artifacts": workspace.models.artifacts}))
        workspace.builds.start(model, lambda watch: build(watch=watch), BUILD_LABELS)

    def _remove_build(self, name: str) -> None:
        lines = inventory.remove_entries(self._workspace.models.artifacts, [name])
        self.notice = " ".join(line.partition(" `")[0] for line in lines)
