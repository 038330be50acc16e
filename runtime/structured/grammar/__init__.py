"""Grammars and JSON schemas as constraints on tokens, through llguidance."""
