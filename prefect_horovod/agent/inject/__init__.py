"""What runs in the job's own Python. Each file stands alone, and imports nothing of ours."""
