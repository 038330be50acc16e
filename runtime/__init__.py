"""Generate: carry out a `Plan`, report a `Step`."""
