"""The one route of the page's script. It takes what the user has done, and gives what the page should now show."""

import json
import secrets
from collections import OrderedDict
from contextlib import suppress

from fastapi import APIRouter, Response
from pydantic import BaseModel

from runtime import IngotError
from ui.web.actions import Action, Visit
from ui.web.frames import Frames, View
from ui.web.open_chat import OpenChat
from ui.web.wording import for_page
from ui.web.workspace import Workspace

_REMEMBERED_ACTIONS = 10_000


class ChatReference(BaseModel):
    """The chat that a page shows. The id follows a rename, and the name outlasts a restart."""

    id: str = ""
    name: str = ""
    is_temporary: bool = False


class Sync(BaseModel):
    chat: ChatReference
    actions: list[Action]
    view: View
    known: dict[str, str]  # A hash of each part that the page has. Those that have not changed are not sent.


def routes(workspace: Workspace) -> APIRouter:
    router, frames, done = APIRouter(), Frames(workspace), OrderedDict[str, None]()
    run = secrets.token_hex(8)  # By which a page knows of a restart.

    def find_chat(wanted: ChatReference) -> OpenChat:
        if found := workspace.chats.get(wanted.id):
            return found
        with suppress(IngotError, OSError):
            if wanted.name:
                return workspace.open_chat(wanted.name)
        chat = workspace.new_chat()
        chat.is_temporary = wanted.is_temporary
        return chat

    @router.post("/sync")
    def sync(body: Sync) -> Response:
        with workspace.lock:
            visit, errors = Visit(workspace, find_chat(body.chat)), []
            for action in (each for each in body.actions if each.id not in done):
                done[action.id] = None
                try:
                    visit.apply(action)
                except (IngotError, OSError) as error:
                    errors.append(for_page(str(error), {}))
            while len(done) > _REMEMBERED_ACTIONS:
                done.popitem(last=False)
            chat = visit.chat
            chat.refresh()
            parts = frames.of(chat, body.view, is_fresh=any(each.kind != "set" for each in body.actions))
            reference = dict(id=chat.id, name=chat.name, is_temporary=chat.is_temporary)
        hashes = {key: str(hash(part)) for key, part in parts.items()}
        changed = {key: part for key, part in parts.items() if body.known.get(key) != hashes[key]}
        told = dict(error=" ".join(errors), notice=visit.notice)
        frame = dict(run=run, chat=reference, hashes=hashes, changed=changed, **told)
        return Response(json.dumps(frame), media_type="application/json")  # In ASCII, as a file's name may be no text.

    return router
