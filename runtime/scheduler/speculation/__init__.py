"""Speculative decoding: n-grams and an EAGLE head propose a tree of draft tokens, and one step verifies them all."""
