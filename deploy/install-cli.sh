#!/bin/sh
# Installs, upgrades or removes only the `aenv` command. All of it is in functions, so that a download that is cut
# short does nothing.
set -eu
umask 022

NAME=install-cli.sh

usage() {
    cat <<END
Usage: install-cli.sh [--prefix DIR] [RELEASE]
       install-cli.sh [--prefix DIR] --uninstall

Installs or upgrades the aenv command, with its man pages and completions.

  RELEASE      A release's URL or folder, or its archive, with SHA256SUMS beside it [default: \$AENV_RELEASE${DEFAULT_RELEASE:+,
               or else $DEFAULT_RELEASE}]
  --prefix     The command goes in DIR/bin [default: ~/.local, or for root /usr/local]
  --uninstall  Remove it. What \`aenv auth\` saved stays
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

install_cli() {
    unpack "$release" aenv-cli
    put_files "$prefix" "$list"
    echo "$("$prefix/bin/aenv" --version) is in $prefix/bin. \`aenv auth\` connects it to a server."
    case :$PATH: in
    *:"$prefix/bin":*) ;;
    *) echo "That folder is not on your PATH. Add it with: export PATH=\"$prefix/bin:\$PATH\"" ;;
    esac
}

uninstall_cli() {
    if [ -f "$list" ]; then
        remove_files "$prefix" "$list"
        echo "aenv is removed from $prefix."
    else
        echo "aenv is not installed in $prefix."
    fi
}

main() {
    action=install_cli release=${AENV_RELEASE:-$DEFAULT_RELEASE} prefix=
    while [ $# -gt 0 ]; do
        case $1 in
        --prefix)
            [ -n "${2-}" ] || fail "--prefix needs a folder"
            prefix=$2 && shift
            ;;
        --prefix=?*) prefix=${1#*=} ;;
        --uninstall) action=uninstall_cli ;;
        -h | --help) usage && return ;;
        -*) fail "there is no option $1; see --help" ;;
        *) release=$1 ;;
        esac
        shift
    done
    if [ -z "$prefix" ]; then
        [ "$(id -u)" -eq 0 ] && prefix=/usr/local || prefix=$HOME/.local
    fi
    case $prefix in /*) ;; *) prefix=$PWD/$prefix ;; esac
    [ ! -e "$prefix/lib/aenv/services.sh" ] || fail "the aenv in $prefix belongs to the server's installation"
    list=$prefix/share/aenv-cli/installed-files
    $action
}

# In a pipe, standard input is this script.
main "$@" </dev/null
