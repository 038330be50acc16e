"""Be the daemon: join the bandit to the runtime, and face the world."""
