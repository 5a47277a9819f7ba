"""What runs on the hosts: the standard library only, Python 3.6 or later, and relative imports.

A job's state lies on the host's disk and not in the agent, so any agent can die, and the next one carries on.
"""
