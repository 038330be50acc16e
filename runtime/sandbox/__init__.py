"""Bounds on a request's work: a process for native code, cancellation, and memory limits."""
