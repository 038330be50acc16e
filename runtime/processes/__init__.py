"""Runs native code that may abort or never end, in a process for each request."""
