"""The process at the far end of a launcher's connection, which answers its requests."""
