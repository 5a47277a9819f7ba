"""Logging in as OpenSSH would: its configuration, keys and routes."""

import warnings

# asyncssh is imported through this package, so this comes first.
with warnings.catch_warnings():
    # asyncssh names algorithms that cryptography has deprecated, which is nothing that a user can mend.
    warnings.filterwarnings("ignore", module=r"asyncssh\.")
    import asyncssh  # noqa: F401
