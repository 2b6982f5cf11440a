#!/bin/sh
# Prepares a host for aenv in a container, with what a container cannot do for itself. All of it is in functions, so
# that a download that is cut short does nothing.
set -eu
umask 022

MODULES=/etc/modules-load.d/aenv.conf
RULES=/etc/udev/rules.d/10-aenv.rules

usage() {
    cat <<END
Usage: docker-setup.sh [--uninstall]

Loads the kernel modules that aenv uses, now and at each boot, and keeps udev from reading guests' disks.
It writes $MODULES and $RULES, which --uninstall removes.
END
}

fail() {
    echo "docker-setup.sh: $*" >&2
    exit 1
}

put() {
    mkdir -p "$(dirname "$1")"
    cat >"$1"
    echo "Wrote $1"
}

reload_udev() {
    [ ! -S /run/udev/control ] || udevadm control --reload
}

prepare() {
    command -v modprobe >/dev/null || fail "modprobe is missing; install the package kmod"
    # udev would probe each new disk as root, and might then assemble an array or link a label that a guest wrote.
    put $RULES <<'END'
SUBSYSTEM=="block", KERNEL=="ublkb*", OPTIONS:="nowatch", ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1", ENV{SYSTEMD_READY}="0"
END
    reload_udev
    # Only those that load, or each boot would report the others as a failure.
    for module in fuse tun veth nf_tables ublk_drv kvm_intel kvm_amd; do
        if modprobe --quiet $module; then echo $module; fi
    done | put $MODULES

    [ -c /dev/kvm ] || echo "There is no /dev/kvm, so guests will be emulated, and slow."
    [ -c /dev/ublk-control ] || echo "This kernel has no ublk, so disks will be served by FUSE."
    for device in /dev/fuse /dev/net/tun; do
        [ -c $device ] || fail "there is no $device, which aenv cannot do without"
    done
    echo "This host is ready for: docker run --privileged -v /dev:/dev -p 8000:8000 aenv"
}

main() {
    case $* in
    -h | --help) usage && return ;;
    '' | --uninstall) ;;
    *) fail "there is no option $*; see --help" ;;
    esac
    [ "$(uname -sm)" = "Linux x86_64" ] || fail "aenv needs x86-64 Linux"
    [ "$(id -u)" -eq 0 ] || fail "this needs root; run it with sudo"
    PATH=$PATH:/usr/sbin:/sbin
    if [ $# -eq 0 ]; then
        prepare
    else
        rm -f $MODULES $RULES
        reload_udev
    fi
}

main "$@" </dev/null
