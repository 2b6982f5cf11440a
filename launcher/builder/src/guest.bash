#!/bin/bash
# What the builder does inside a guest, as root. It uses only the initramfs's bash and BusyBox, so it works in
# any image.
#
# Usage: guest.bash CURRENT_USER WORKDIR FUNCTION ARGUMENT...
set -euo pipefail
shopt -s dotglob nullglob
umask 022

current_user=$1 workdir=$2
shift 2
image_path=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
PATH=/dev/.aenv/bin
# On the root disk, so that files reach their places by renaming. A capture leaves out what was freed.
STAGING=/.aenv-build
BAD_ARCHIVE=65

fail() {
    echo "$*" >&2
    exit 1
}

# entry_in FILE KEY: sets `fields` to the line of a passwd or group file that has this name or number.
entry_in() {
    [[ -r $1 ]] || return 1
    while IFS=: read -ra fields || ((${#fields[@]})); do
        [[ ${fields[0]-} != "$2" && ${fields[2]-} != "$2" ]] || return 0
    done <"$1"
    return 1
}

is_number() {
    [[ $1 && $1 != *[!0-9]* ]]
}

# look_up USER[:GROUP]: sets uid, gid and home.
look_up() {
    local user=${1%%:*} group=
    [[ $1 != *:* ]] || group=${1#*:}
    if entry_in /etc/passwd "$user"; then
        uid=${fields[2]} gid=${fields[3]} home=${fields[5]:-/}
    elif [[ $user == root || $user == 0 ]]; then
        uid=0 gid=0 home=/root
    elif is_number "$user"; then
        uid=$user gid=$user home=/
    else
        fail "there is no user $user"
    fi
    if [[ -z $group ]]; then
        return
    elif entry_in /etc/group "$group"; then
        gid=${fields[2]}
    elif [[ $group == root ]]; then
        gid=0
    elif is_number "$group"; then
        gid=$group
    else
        fail "there is no group $group"
    fi
}

# absolute PATH: sets `path`. A relative one starts where commands do.
absolute() {
    path=$1
    [[ $path == /* || $path == \~ || $path == \~/* ]] || path=${workdir:-\~}/$path
    if [[ $path != /* ]]; then
        look_up "$current_user"
        path=$home/${path#\~}
    fi
}

# make_folders PATH OWNER: only those that are missing get this owner. They are added to `made`.
made=()
make_folders() {
    [[ -n $1 && ! -d $1 ]] || return 0
    make_folders "${1%/*}" "$2"
    [[ ! -d $1 ]] || return 0
    if [[ -L $1 ]]; then mkdir -p "$(readlink -f "$1")"; else mkdir "$1"; fi
    [[ $2 == 0:0 ]] || chown "$2" "$1"
    made+=("$1")
}

# Prints the folder's full name.
set_workdir() {
    absolute "$1"
    look_up "$current_user"
    make_folders "$path" "$uid:$gid"
    cd "$path"
    printf %s "${PWD/#\/\//\/}"
}

append() {
    [[ ! -s $1 || -z $(tail -c 1 "$1") ]] || echo >>"$1"
    echo "$2" >>"$1"
}

add_user() {
    local name=${1%%:*} id=1000 group shell=/bin/bash
    if [[ $name != root ]] && ! is_number "$name" && ! entry_in /etc/passwd "$name"; then
        [[ $name == [A-Za-z_]* && $name != *[!A-Za-z0-9_.-]* ]] || fail "$name cannot be a user's name"
        [[ -x $shell ]] || shell=/bin/sh
        entry_in /etc/passwd 0 || append /etc/passwd "root:x:0:0:root:/root:$shell"
        entry_in /etc/group 0 || append /etc/group root:x:0:
        while entry_in /etc/passwd $id || entry_in /etc/group $id; do id=$((id + 1)); done
        if entry_in /etc/group "$name"; then
            group=${fields[2]}
        else
            group=$id
            append /etc/group "$name:x:$id:"
            [[ ! -f /etc/gshadow ]] || append /etc/gshadow "$name:*::"
        fi
        append /etc/passwd "$name:x:$id:$group::/home/$name:$shell"
        [[ ! -f /etc/shadow ]] || append /etc/shadow "$name:*:::::::"
        if [[ ! -d /home/$name ]]; then
            mkdir -p "/home/$name"
            [[ ! -d /etc/skel ]] || cp -a /etc/skel/. "/home/$name"
            chown -Rh "$id:$group" "/home/$name"
        fi
        chown "$id:$group" "/home/$name"
    fi
    look_up "$1"
}

add_account() {
    add_user user
    mkdir -p /etc/sudoers.d
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
    chmod 0440 /etc/sudoers.d/user
    if [[ -f /etc/sudoers ]] && ! grep -q '^[#@]includedir /etc/sudoers.d' /etc/sudoers; then
        append /etc/sudoers '#includedir /etc/sudoers.d'
    fi
}

has() {
    PATH=$image_path type -P "$1" >/dev/null
}

# Sets `lacking` to the names that Debian has for the packages.
find_lacking() {
    local pair
    lacking=()
    for pair in bash:bash sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
        has "${pair%:*}" || lacking+=("${pair#*:}")
    done
    [[ -s /etc/ssl/certs/ca-certificates.crt || -s /etc/pki/tls/certs/ca-bundle.crt || -s /etc/ssl/ca-bundle.pem ]] ||
        lacking+=(ca-certificates)
}

add_tools() {
    local manager
    find_lacking
    ((${#lacking[@]})) || return 0
    echo "The image lacks ${lacking[*]}"
    PATH=$image_path
    for manager in apt-get apk dnf microdnf yum zypper pacman none; do
        ! has $manager || break
    done
    case $manager in
    apt-get)
        local patience=(-o Acquire::Retries=0 -o Acquire::http::Timeout=20)
        apt-get -q "${patience[@]}" update || true
        DEBIAN_FRONTEND=noninteractive apt-get -qy "${patience[@]}" install --no-install-recommends "${lacking[@]}"
        ;;
    apk) apk add --no-cache "${lacking[@]}" ;;
    dnf | microdnf | yum)
        lacking=("${lacking[@]/iproute2/iproute}")
        $manager install -y "${lacking[@]/procps/procps-ng}"
        ;;
    zypper) zypper --non-interactive install "${lacking[@]}" ;;
    pacman) pacman -Sy --noconfirm --needed "${lacking[@]/procps/procps-ng}" ;;
    none) fail "It has no package manager that aenv knows" ;;
    esac || fail "Still lacking: ${lacking[*]}"
}

# untar FILE FLAG...: BusyBox's tar does not tell by itself that a short file is compressed.
untar() {
    local filter=
    case $(xxd -p -l 3 "$1") in
    1f8b*) filter='zcat' ;;
    425a68) filter='bzcat' ;;
    fd377a) filter='xzcat' ;;
    esac
    if [[ -z $filter ]]; then
        tar --numeric-owner -f "$@"
    else
        # What follows the end of the archive must be read too, or the filter would fail.
        $filter <"$1" | { tar --numeric-owner -f - "${@:2}" && cat >/dev/null; }
    fi
}

# unpack NUMBER [PATH]: unpacks an uploaded archive, and sets `items` to that path in it, or to its items.
unpack() {
    local folder=$STAGING/$1
    mkdir -p "$folder"
    untar "$folder.tar" -x -C "$folder" || exit $BAD_ARCHIVE
    rm "$folder.tar"
    if (($# == 1)); then
        items=("$folder"/*/*)
    else
        items=("$folder/$2")
        [[ -e $folder/$2 || -L $folder/$2 ]] || fail "$2 is not among the uploaded files"
    fi
}

# merge SOURCE FOLDER: moves what one folder holds into another. A link to a folder is followed, not replaced.
merge() {
    local entry moved=()
    for entry in "$1"/*; do
        if [[ -d $entry && ! -L $entry && -d $2/${entry##*/} ]]; then
            merge "$entry" "$2/${entry##*/}"
        else
            moved+=("$entry")
        fi
    done
    ((${#moved[@]} == 0)) || printf '%s\0' "${moved[@]}" | xargs -0 mv -f -t "$2/"
}

# copy DESTINATION OWNER MODE [PATH]. Either of OWNER and MODE may be empty.
copy() {
    local owner=0:0 item
    absolute "$1"
    if [[ $2 ]]; then
        look_up "$2"
        owner=$uid:$gid
    fi
    unpack 0 "${@:4}"
    # These cover the image's own files.
    umount -l /etc/hosts /etc/hostname /etc/resolv.conf
    for item in "${items[@]}"; do
        if (($# == 3)) && [[ ${item%/*} == *.unpack && -f $item && $(untar "$item" -t 2>/dev/null | head -n 1) ]]; then
            mkdir "$item.d"
            untar "$item" -x -C "$item.d"
            item=$item.d
        fi
        [[ -z $2 ]] || chown -Rh "$owner" "$item"
        [[ -z $3 || -L $item ]] || chmod -R -- "$3" "$item"
        if [[ -d $item && ! -L $item ]]; then
            make_folders "$path" "$owner"
            merge "$item" "$path"
        elif [[ $path == */ || $path == */. || -d $path ]] || ((${#items[@]} > 1)); then
            make_folders "$path" "$owner"
            mv -f -t "$path/" "$item"
        else
            make_folders "${path%/*}" "$owner"
            mv -fT "$item" "$path"
        fi
    done
    rm -rf $STAGING
}

# export_items ARCHIVE PARENTS PATTERN...: packs what matches as items. The VM is thrown away afterwards.
export_items() {
    local archive=$1 parents=$2 view=/dev/.aenv/items number=0 pattern matches match name place IFS=
    shopt -s globstar
    mkdir $view
    for pattern in "${@:3}"; do
        # shellcheck disable=SC2206 # it is a pattern
        if [[ -e /$pattern ]]; then matches=("/$pattern"); else matches=(/$pattern); fi
        for match in "${matches[@]}"; do
            [[ -e $match ]] || fail "the source has no $pattern"
            name=${match##*/}
            [[ $name && $name != . && $name != .. ]] || name=folder
            [[ -z $parents ]] || name=parents/${match#*/./}
            printf -v place %s/%06d/%s $view $((++number)) "$name"
            # A bind mount follows a link, and leaves out what is mounted below it.
            if [[ -d $match ]]; then mkdir -p "$place"; else mkdir -p "${place%/*}" && : >"$place"; fi
            mount -o bind "$match" "$place"
        done
    done
    # If the whole root is copied, tar leaves its own output out.
    tar -c -f "$archive" -C $view .
}

# attach NUMBER TARGET: mounts an uploaded archive's one item, or else an empty folder.
attach() {
    absolute "$2"
    if [[ -f $STAGING/$1.tar ]]; then
        unpack "$1"
        ((${#items[@]} == 1)) || fail "the source of the mount on $2 must be one file or folder"
    else
        items=("$STAGING/$1")
        mkdir -p "${items[0]}"
        chmod 1777 "${items[0]}"
    fi
    if [[ -d ${items[0]} ]]; then
        make_folders "$path" 0:0
    elif [[ ! -e $path ]]; then
        make_folders "${path%/*}" 0:0
        : >"$path"
        made+=("$path")
    fi
    mount -o bind "${items[0]}" "$path"
    printf '%s\0' "$path" >>$STAGING/mounted
    ((${#made[@]} == 0)) || printf '%s\0' "${made[@]}" >>$STAGING/made
}

detach_all() {
    local mounted index
    mapfile -d '' mounted <$STAGING/mounted
    [[ ! -f $STAGING/made ]] || mapfile -d '' made <$STAGING/made
    for ((index = ${#mounted[@]}; index--; )); do
        umount -l "${mounted[index]}" || true
    done
    for ((index = ${#made[@]}; index--; )); do
        rmdir "${made[index]}" 2>/dev/null || [[ -d ${made[index]} ]] || rm -f "${made[index]}"
    done
    rm -rf $STAGING
}

require_free() {
    local free=$(($(stat -f -c '%a * %S' /) >> 20))
    ((free >= $1)) || fail "$free MiB of the disk are free, not $1; import the image with a larger --disk-size"
}

"$@"
