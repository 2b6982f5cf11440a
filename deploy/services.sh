#!/bin/sh
# What installing and removing aenv do to its services. install.sh and the Debian package both call this.
#
# Usage: services.sh enable | dev | no-dev | setup | refresh | announce | remove
set -eu

PATH=$(cd "$(dirname "$0")/../../bin" && pwd):$PATH:/usr/sbin:/sbin
ENVIRONMENT=/etc/aenv/environment
DEV=/etc/systemd/system/aenv.service.d/dev.conf
CLUSTER_UNITS="aenv-gateway.service aenv-scheduler.service"

has_systemd() {
    [ -d /run/systemd/system ]
}

# With the units' variables, and none of aenv's that the caller has exported for a client.
server() (
    for name in $(env | sed -n 's/^\(AENV_[A-Z_]*\)=.*/\1/p') API_ADDR; do
        [ "$name" = AENV_DEBIAN_MIRROR ] || [ "$name" = AENV_FIRECRACKER_RELEASES ] || unset "$name"
    done
    set -a
    # shellcheck source=/dev/null
    [ ! -f $ENVIRONMENT ] || . $ENVIRONMENT
    exec aenv-server "$@"
)

# Before Linux 6.9, guests do not survive a restart of blockd.
can_restart_blockd() {
    printf '%s\n' 6.9 "$(uname -r)" | sort --version-sort --check=quiet
}

refresh() {
    has_systemd || return 0
    systemctl daemon-reload
    if can_restart_blockd; then
        systemctl try-restart aenv-blockd.service
    elif systemctl is-active --quiet aenv-blockd.service; then
        echo "The old aenv-blockd still runs, since this kernel cannot restart it under sandboxes."
        echo "To pause them and finish the upgrade: aenv-server shutdown && systemctl start aenv"
    fi
    # shellcheck disable=SC2086 # several words
    systemctl try-restart aenv.service $CLUSTER_UNITS
}

announce() {
    flag=
    [ ! -f $DEV ] || flag=--dev
    exports=$(server $flag env)
    echo
    if ! has_systemd; then
        echo "aenv is installed. systemd does not run here, so start it with: sudo aenv-server${flag:+ $flag}"
    elif systemctl is-active --quiet aenv.service; then
        echo "aenv is installed, and running."
    else
        echo "aenv is installed. Start it with: sudo systemctl start aenv"
    fi
    if [ -n "$flag" ]; then
        echo "It takes any API key, on loopback only."
    else
        echo "Its API key is $(eval "$exports" && printenv E2B_API_KEY)"
    fi
    printf "For E2B's SDKs and the aenv command:\n\n%s\n" "$exports"
}

remove() {
    # Only a server that has run since the last boot or reset has a pool, and so perhaps VMs.
    if [ -n "$(ls -A /run/aenv/pools 2>/dev/null)" ]; then
        server shutdown
    else
        server reset
    fi
    # shellcheck disable=SC2086 # several words
    if has_systemd; then
        systemctl disable --quiet aenv.service $CLUSTER_UNITS
        systemctl stop aenv.service aenv-blockd.service aenv-setup.service $CLUSTER_UNITS
    elif command -v systemctl >/dev/null; then
        systemctl disable --quiet aenv.service $CLUSTER_UNITS
    fi
    no_dev
}

no_dev() {
    rm -f $DEV
    rmdir "$(dirname $DEV)" 2>/dev/null || true
}

case ${1-} in
enable) ! command -v systemctl >/dev/null || systemctl enable --quiet aenv.service ;;
dev) mkdir -p "$(dirname $DEV)" && printf '[Service]\nEnvironment=AENV_SERVER_FLAGS=--dev\n' >$DEV ;;
no-dev) no_dev ;;
setup) server setup ;;
refresh | announce | remove) "$1" ;;
*)
    echo "usage: $0 enable | dev | no-dev | setup | refresh | announce | remove" >&2
    exit 2
    ;;
esac
