"""Talking to the agents on the hosts: transports, connections, and a job's session."""
