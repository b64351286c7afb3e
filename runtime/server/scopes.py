"""Which requests may share cached prompts. A client can tell what it shared, from `cached_tokens` or the delay."""

import hashlib
import json
import secrets

from starlette.datastructures import Headers

from runtime.server.fields import Common


def bearer_key(headers: Headers) -> str:
    """Return the API key that a request came with, or "" if none."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def cache_scope(headers: Headers, request: Common | None = None) -> str:
    """Return a hash that is the same for requests that may share. The key counts even if the server asks for none."""
    if request and request.cache_prompt is False:
        return secrets.token_hex(32)
    names = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
    parts = [bearer_key(headers), *(getattr(request, name, None) for name in names)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
