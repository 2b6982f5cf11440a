#!/bin/sh
# Installs, upgrades or removes aenv's server and commands. All of it is in functions, so that a download that is cut
# short does nothing.
set -eu
umask 022

NAME=install.sh
PREFIX=/usr/local
LIST=$PREFIX/share/aenv/installed-files
SERVICES=$PREFIX/lib/aenv/services.sh

usage() {
    cat <<END
Usage: install.sh [--dev | --no-dev] [--no-setup] [RELEASE]
       install.sh --uninstall

Installs or upgrades aenv in $PREFIX, and sets up this host and systemd. Sandboxes keep running.

  RELEASE      A release's URL or folder, or its archive, with SHA256SUMS beside it [default: \$AENV_RELEASE${DEFAULT_RELEASE:+,
               or else $DEFAULT_RELEASE}]
  --dev        Take any API key, on loopback only. Upgrades keep this, until --no-dev
  --no-setup   Leave out \`aenv-server setup\`, as for a gateway's or a scheduler's machine
  --uninstall  Pause every sandbox and remove aenv. Its data and settings stay
END
}

# >>> The same in install.sh and install-cli.sh, since each must work alone in a pipe.

# `make dist RELEASE_URL=…` fills this in.
DEFAULT_RELEASE=''

fail() {
    echo "$NAME: $*" >&2
    exit 1
}

# get SOURCE FILE
get() {
    case $1 in
    http://* | https://*)
        if command -v curl >/dev/null; then
            curl --fail --silent --show-error --location --retry 3 --output "$2" "$1"
        elif command -v wget >/dev/null; then
            wget --quiet --output-document "$2" "$1"
        else
            fail "downloading needs curl or wget"
        fi
        ;;
    *) cp -- "${1#file://}" "$2" ;;
    esac || fail "cannot get $1"
}

sha256() {
    if command -v sha256sum >/dev/null; then sha256sum; else shasum -a 256; fi | cut -d ' ' -f 1
}

# unpack RELEASE STEM: checks the release's archive STEM-VERSION-PLATFORM.tar.gz, and unpacks it as $work/tree.
unpack() {
    [ -n "$1" ] || fail "no release is named; give its URL, folder or archive, or set AENV_RELEASE"
    platform=$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m | sed s/arm64/aarch64/)
    case $1 in
    *.tar.gz) folder=$(dirname -- "$1") archive=$(basename -- "$1") ;;
    *) folder=${1%/} archive= ;;
    esac
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    trap 'exit 1' HUP INT TERM
    get "$folder/SHA256SUMS" "$work/sums"
    listed=$(tr -d '\r' <"$work/sums" | awk -v form="^$2-[0-9][^/]*-${platform}[.]tar[.]gz$" -v only="$archive" \
        '$2 ~ form && (only == "" || $2 == only) { print $1, $2; exit }')
    [ -n "$listed" ] || fail "$folder/SHA256SUMS lists no ${archive:-archive} of $2 for $platform"
    archive=${listed#* }
    echo "Installing $folder/$archive"
    get "$folder/$archive" "$work/archive"
    [ "$(sha256 <"$work/archive")" = "${listed%% *}" ] ||
        fail "$archive does not have the SHA-256 that SHA256SUMS gives; nothing was installed"
    mkdir "$work/tree"
    tar -x -z -o -f "$work/archive" -C "$work/tree" --strip-components 1
    "$work/tree/bin/aenv" --version >/dev/null || fail "its programs do not run here; nothing was installed"
}

# put_files PREFIX LIST: each by a rename, so that a running program is left whole. LIST records them.
put_files() {
    (cd "$work/tree" && find . -type f | cut -c 3- | sort) >"$work/files"
    mkdir -p "$(dirname "$2")" || fail "cannot write to $1"
    touch "$2" || fail "cannot write to $1"
    grep -v -x -F -f "$work/files" "$2" >"$work/stale" || true
    cat "$work/files" "$work/stale" >"$2"
    while read -r file; do
        mkdir -p "$(dirname "$1/$file")"
        cp "$work/tree/$file" "$1/$file.new"
        mv -f "$1/$file.new" "$1/$file"
    done <"$work/files"
    remove_files "$1" "$work/stale"
    cp "$work/files" "$2"
}

# remove_files PREFIX LIST: and the list, and aenv's own folders if that empties them.
remove_files() {
    while read -r file; do rm -f "$1/$file"; done <"$2"
    rm "$2"
    for own in "$1"/lib/aenv "$1"/share/aenv "$1"/share/aenv-cli "$1"/share/doc/aenv "$1"/share/doc/aenv-cli; do
        [ ! -d "$own" ] || find "$own" -depth -type d -empty -delete
    done
}

# <<<

install_packages() {
    command -v apt-get >/dev/null || fail "install your system's equivalent of these, and run this again: $*"
    echo "Installing with apt-get: $*"
    # One unreachable third-party source fails the update but leaves the distribution's lists usable.
    apt-get update -qq || true
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends --no-remove "$@" >/dev/null
}

install_dependencies() {
    set --
    for pair in mmdebstrap:mmdebstrap ip:iproute2 nft:nftables modprobe:kmod; do
        command -v "${pair%:*}" >/dev/null || set -- "$@" "${pair#*:}"
    done
    [ -e /usr/share/keyrings/debian-archive-keyring.gpg ] || set -- "$@" debian-archive-keyring
    [ -d /etc/ssl/certs ] || set -- "$@" ca-certificates
    [ $# -eq 0 ] || install_packages "$@"
}

# QEMU is large, and only `setup` can tell whether KVM works well enough to do without it.
set_up_host() {
    {
        "$SERVICES" setup 2>&1 && touch "$work/is-set-up"
    } | tee "$work/said"
    [ ! -e "$work/is-set-up" ] || return 0
    grep -q 'QEMU is missing' "$work/said" && install_packages qemu-system-x86 && "$SERVICES" setup
}

install_aenv() {
    unpack "$release" aenv
    [ -z "$setup" ] || install_dependencies
    [ -f $LIST ] && is_new= || is_new=yes
    put_files $PREFIX $LIST
    for pair in config.toml:644 environment:600; do
        file=${pair%:*}
        [ -e "/etc/aenv/$file" ] || install -D -m "${pair#*:}" "$PREFIX/share/aenv/$file" "/etc/aenv/$file"
    done
    [ -z "$mode" ] || "$SERVICES" "$mode"
    if [ -n "$setup" ]; then
        [ -z "$is_new" ] || "$SERVICES" enable
        set_up_host || fail "the programs are installed, but the host is not set up; mend that, and run this again"
    fi
    "$SERVICES" refresh
    [ -z "$setup" ] || "$SERVICES" announce
}

uninstall_aenv() {
    if [ ! -f $LIST ]; then
        echo "aenv is not installed in $PREFIX."
        return
    fi
    [ ! -x $SERVICES ] || "$SERVICES" remove || fail "aenv could not be stopped, so it stays installed"
    remove_files $PREFIX $LIST
    [ ! -d /run/systemd/system ] || systemctl daemon-reload
    echo "aenv is removed. Its settings and data stay: by default /etc/aenv, /var/lib/aenv and /var/cache/aenv."
}

main() {
    action=install_aenv release=${AENV_RELEASE:-$DEFAULT_RELEASE} mode='' setup=yes
    for argument; do
        case $argument in
        --dev | --no-dev) mode=${argument#--} ;;
        --no-setup) setup= ;;
        --uninstall) action=uninstall_aenv ;;
        -h | --help) usage && return ;;
        -*) fail "there is no option $argument; see --help" ;;
        *) release=$argument ;;
        esac
    done
    [ "$(uname -sm)" = "Linux x86_64" ] || fail "the server needs x86-64 Linux; install-cli.sh installs only the client"
    [ "$(id -u)" -eq 0 ] || fail "this needs root; run it with sudo"
    [ ! -e /usr/lib/aenv/services.sh ] || fail "aenv is installed as a package; upgrade or remove it with apt-get"
    PATH=$PATH:/usr/sbin:/sbin
    $action
}

# In a pipe, standard input is this script.
main "$@" </dev/null
