"""What runs beside a job, with or without an agent: its wrappers, and their files on the host's disk."""
