"""Fill-in-the-middle: how a code model is shown the text before and after a gap."""

from collections.abc import Collection
from typing import NamedTuple

_OTHER_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<fim_pad>", "<file_sep>", "▁<EOT>")


class InfillFormat(NamedTuple):
    """The tokens before the prefix, the suffix and the middle. With none for the middle, the suffix comes first."""

    prefix: str
    suffix: str
    middle: str = ""

    @staticmethod
    def of(added_tokens: Collection[str]) -> "InfillFormat | None":
        return next((form for form in _FORMATS if all(each in added_tokens for each in form if each)), None)

    @property
    def ends(self) -> list[str]:
        """The tokens that end the middle. An instruct model's stop tokens do not list them."""
        return [*filter(None, self), *_OTHER_ENDS]

    def prompt(self, prefix: str, suffix: str) -> str:
        before, after = self.prefix + prefix, self.suffix + suffix
        return before + after + self.middle if self.middle else after + before


_FORMATS = [
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen's and Granite 4's.
    InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder's and Granite 3's.
    InfillFormat("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek's.
    InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama's.
    InfillFormat("[PREFIX]", "[SUFFIX]"),  # Codestral's.
]
