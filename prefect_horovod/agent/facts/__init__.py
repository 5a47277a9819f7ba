"""Looking at a host: its machine, devices, software and the job's environment. Nothing here judges."""
