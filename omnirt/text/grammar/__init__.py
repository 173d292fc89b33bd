"""Structured output with llguidance: `builder` writes a request's grammar, and `matcher` masks logits with it."""
