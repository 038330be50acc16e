"""HTTP plumbing: keys, errors, JSON, worker threads, and the way into the request queue."""
