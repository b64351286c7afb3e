"""Chat templates, tokenizing and detokenizing."""
