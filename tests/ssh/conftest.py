from support.ssh_fixtures import at_home, box, dot_ssh  # noqa: F401
