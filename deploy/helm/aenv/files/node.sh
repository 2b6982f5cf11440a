#!/bin/bash
# The life of a node's container. Every VM dies with its PID namespace, and so with the first process in it.
#
# Usage: node.sh run                                  that process, which also reaps orphans, as any bash does
#        node.sh ready                                the readiness probe
#        node.sh stop DRAIN_SECONDS SHUTDOWN_SECONDS  the preStop hook
set -uo pipefail

STATE=${AENV_HOME:?}/pod
# The drain is a pod's and not an operator's, so the next pod is to end it.
OWN_DRAIN=$STATE/drained
STOPPING=$STATE/stopping
# Enough to outlast a gateway's restart. After an uninstall, none comes back.
GATEWAY_ATTEMPTS=10
# How often a drain looks whether there is still a node to move to.
ROUND_SECONDS=30

say() {
    echo "node.sh: $*" >&2
}

# The server is not the first process, because `aenv-server shutdown` ends it before pausing anything, and because
# sandboxes can outlive its crash.
run() {
    mkdir -p "$STATE" && rm -f "$STOPPING" || exit
    trap '[[ -e $STOPPING ]] || shut_down 0; exit 0' TERM INT
    undrain &
    while true; do
        if [[ ! -e $STOPPING ]]; then
            aenv-server &
            wait $!
            say "the server has ended with status $?"
        fi
        sleep 2 &
        wait $!
    done
}

undrain() {
    while [[ -e $OWN_DRAIN && ! -e $STOPPING ]]; do
        if [[ $(survey) =~ ^(ready|draining) ]] && aenv node undrain "$AENV_NODE_NAME"; then
            rm "$OWN_DRAIN"
            say "the last pod's drain has been ended"
        else
            sleep 2
        fi
    done
}

# A rolling update must not drain the next node until this one takes sandboxes.
ready() {
    [[ ! -e $OWN_DRAIN ]] && : <>"/dev/tcp/$AENV_ADVERTISE/${AENV_CLUSTER_ADDR##*:}"
}

# Prints this node's state, and how many others are ready.
survey() {
    timeout 20 aenv node list --json | jq --raw-output --arg me "$AENV_NODE_NAME" '
        (map(select(.name == $me and .state != "lost"))[0].state // "absent") + " " +
        (map(select(.name != $me and .state == "ready")) | length | tostring)'
}

drain() {
    local deadline=$((SECONDS + $1)) failures=0 found state others left
    while ((SECONDS < deadline && failures < GATEWAY_ATTEMPTS)); do
        if ! found=$(survey); then
            failures=$((failures + 1))
            sleep 2
            continue
        fi
        failures=0
        read -r state others <<<"$found"
        if [[ $state != @(ready|draining) || $others == 0 ]]; then
            say "nothing can move: this node is $state, and $others others are ready"
            return 1
        fi
        # First, so that no drain is ever left without its mark.
        [[ $state == draining ]] || touch "$OWN_DRAIN"
        left=$((deadline - SECONDS))
        left=$((left > ROUND_SECONDS ? ROUND_SECONDS : left < 1 ? 1 : left))
        aenv node drain "$AENV_NODE_NAME" --timeout "${left}s" && return
        sleep 1
    done
    return 1
}

# A limit of 0 is none. The VMs die in any case, but only a reset removes their devices and cgroups from the host.
shut_down() {
    touch "$STOPPING"
    timeout --foreground --signal KILL "$1" aenv-server shutdown && return
    say "the shutdown has failed; any sandbox that still runs is lost"
    aenv-server reset
    return 1
}

stop() {
    drain "$1" || say "the node is not drained; what is left is paused here"
    shut_down "$2"
}

case ${1-}:$# in
run:1 | ready:1 | stop:3) "$@" ;;
*)
    say "usage: node.sh run | ready | stop DRAIN_SECONDS SHUTDOWN_SECONDS"
    exit 2
    ;;
esac
