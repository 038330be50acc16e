"""What the other commands do: bench, record, replay, doctor, export and datastores."""
