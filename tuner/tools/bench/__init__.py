"""Races servers on real models. They take turns on each prompt, so they share the noise."""
