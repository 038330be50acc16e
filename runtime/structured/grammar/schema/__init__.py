"""JSON Schema: as rules that bind an answer, and as a check of the finished one."""
