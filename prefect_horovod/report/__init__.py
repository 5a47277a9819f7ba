"""Markdown, tables and charts from a result and its run folder. Nothing here knows Prefect."""
