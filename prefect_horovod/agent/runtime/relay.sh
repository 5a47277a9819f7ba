#!/bin/sh
# Stands in for ssh. It leaves mpirun's request for the agent, and the launcher has that host's agent run it.
request="$PREFECT_HOROVOD_ATTEMPT_DIR/relay/$$"
printf '%s\0' "$@" END >"$request"
printf . 1<>"$PREFECT_HOROVOD_ATTEMPT_DIR/bell"
# MPICH gives up if its "ssh" ends before the proxy has connected. Opening the gate blocks until then.
case "$*" in *hydra_pmi_proxy*) : <"$PREFECT_HOROVOD_ATTEMPT_DIR/relay-gate" ;; esac
