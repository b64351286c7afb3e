"""A tenant's tokenizer, chat template and stop tokens: those that its delta brings, and otherwise the base's."""

import logging
from dataclasses import replace
from typing import NamedTuple

from tokenizers import Tokenizer

from runtime.engine.prompts import Prompts, load_tokenizer
from runtime.format.delta import Delta
from runtime.format.manifest import TOKENIZER_FILE, TextSettings
from runtime.system.errors import IngotError
from runtime.text.prompt_formats import PromptFormat, find_format
from runtime.text.vocabulary import check_vocabulary


class TenantTokenizer(NamedTuple):
    tokenizer: Tokenizer | None
    text: TextSettings
    stops: tuple[str, ...]  # Strings that end a turn, if the tokenizer has no token for that.


def load_tenant_tokenizer(name: str, delta: Delta, vocab_size: int, base: Prompts) -> TenantTokenizer:
    description = delta.description
    tokenizer = base.tokenizer
    stops: tuple[str, ...] = ()
    has_own_tokenizer = TOKENIZER_FILE in delta.files
    text = _inherited(description.text, base.settings, has_own_tokenizer) if description.text else base.settings
    if has_own_tokenizer:
        try:
            tokenizer = load_tokenizer(delta.folder / TOKENIZER_FILE)
        except ValueError as error:
            raise IngotError(f"The {TOKENIZER_FILE} of {delta.name} is damaged. Make the delta again.") from error
    elif tokenizer and vocab_size > base.vocab_size:
        sizes = f"{delta.name} has {vocab_size} tokens and the base has {base.vocab_size}"
        advice = "Put the fine-tune's beside it, or name it in `ingot delta import --tokenizer`."
        raise IngotError(f"{sizes}, but it comes without a tokenizer. {advice}")
    if prompt_format := _prompt_format(name, delta):
        text = replace(text, chat_template=prompt_format.chat_template, system_prompt=None)
        if tokenizer and (token := tokenizer.token_to_id(prompt_format.stop)) is not None:
            text = replace(text, stop_tokens=sorted({*text.stop_tokens, token}))
        else:
            stops = (prompt_format.stop,)
    if description.system_prompt is not None:
        text = replace(text, system_prompt=description.system_prompt)
    if tokenizer and (has_own_tokenizer or vocab_size != base.vocab_size):
        check_vocabulary(delta.name, tokenizer, text, vocab_size)
    return TenantTokenizer(tokenizer, text, stops)


def _inherited(own: TextSettings, base: TextSettings, has_own_tokenizer: bool) -> TextSettings:
    """Return a fine-tune's settings, with its base's wherever it states none."""
    own = replace(own, sampling=own.sampling or base.sampling)
    if not (own.chat_template and has_own_tokenizer):  # A template may name tokens that only the base states.
        own = replace(own, special_tokens=base.special_tokens | own.special_tokens)
    shares_template = bool(base.chat_template) and own.chat_template in (None, base.chat_template)
    if shares_template:
        own = replace(own, chat_template=base.chat_template, system_prompt=own.system_prompt or base.system_prompt)
    if shares_template or not has_own_tokenizer:  # Its turns end as the base's do.
        own = replace(own, stop_tokens=sorted({*own.stop_tokens, *base.stop_tokens}))
    return own


def _prompt_format(name: str, delta: Delta) -> PromptFormat | None:
    """Return the format that a delta names. FastChat has a hundred, so its own template stands in for one we lack."""
    named, text = delta.description.conv_template, delta.description.text
    try:
        return find_format(named) if named else None
    except IngotError:
        if not (text and text.chat_template):
            raise
    logging.getLogger("ingot").warning(f"warning: {name} has an unknown conv_template, so its own template is used.")
    return None
