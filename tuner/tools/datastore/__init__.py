"""From the user's files to a datastore: walk, read, tokenize, write."""
