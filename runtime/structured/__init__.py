"""Chat templates, and the grammars and schemas that an answer must obey."""
