# systemd-tmpfiles, the cleaner of /tmp that a running job must outlast.
# shellcheck shell=bash disable=SC2034
packages="systemd"
