"""The user's SSH files, however they were saved."""

from prefect_horovod.hosts.files import MAX_BYTES, decode


def read_text(path: str) -> str:
    """Nothing, for a file that is missing or closed to us. Raises BadInput for one that isn't text."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError:
        return ""
    return decode(content, path).replace("\ufeff", "")
