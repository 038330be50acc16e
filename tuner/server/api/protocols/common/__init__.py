"""The request fields and the parts of an answer that every API shares."""
