"""Trains a head to draft for one target, from that target's own hidden states."""
