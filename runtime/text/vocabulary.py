"""Checks that a tokenizer belongs to a model. With another, the model reads nonsense or its replies are empty."""

from tokenizers import Tokenizer

from runtime.format.manifest import TextSettings
from runtime.system.files import BadFile

_USUAL_PADDING = 64  # Rows. It is more than the whole vocabulary of a model that reads letters.


def is_too_small(tokenizer: Tokenizer, vocab_size: int) -> bool:
    """Tell whether most of an embedding's rows have no token, which is more than padding explains."""
    size = tokenizer.get_vocab_size(with_added_tokens=False)  # With them, counting copies the whole vocabulary.
    size = max([size, *(token + 1 for token in tokenizer.get_added_tokens_decoder())])
    return vocab_size - size > max(size, _USUAL_PADDING)


def check_vocabulary(name: str, tokenizer: Tokenizer, text: TextSettings, vocab_size: int) -> None:
    """Refuse a tokenizer that does not fit an embedding of `vocab_size` rows.

    Embeddings are often padded, and many tokenizers add a token, such as one for padding, that the model never reads.
    """
    advice = "Put the model's own tokenizer.json or tokenizer.model in place of it."
    if is_too_small(tokenizer, vocab_size) or tokenizer.get_vocab_size(with_added_tokens=False) > vocab_size:
        size = tokenizer.get_vocab_size()
        raise BadFile(f"The tokenizer of {name} has {size} tokens, but the model has {vocab_size}. {advice}")
    template = text.chat_template or ""
    named = {spelling for field, spelling in text.special_tokens.items() if field in template}
    for token, each in sorted(tokenizer.get_added_tokens_decoder().items()):
        if token >= vocab_size and (each.content in named or each.content in template):
            raise BadFile(
                f"The chat template of {name} uses {each.content}, which is token {token}, but the model has only"
                f" {vocab_size}. Save the model with its resized embedding and head, or use its own tokenizer."
            )
