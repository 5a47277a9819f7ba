"""A job's checkpoints: which are complete, who holds their folder, and which to resume from."""
