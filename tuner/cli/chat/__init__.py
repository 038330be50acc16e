"""`spectune chat`: a client of the daemon's own API, for a terminal."""
