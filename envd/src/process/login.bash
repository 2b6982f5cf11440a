# Reads the profiles as a login shell would, but keeps /etc/profile from discarding the PATH that the shell
# was started with. envd has bash run this through BASH_ENV, or through PROMPT_COMMAND if it is interactive.

case $- in *i*) _aenv_hook=PROMPT_COMMAND ;; *) _aenv_hook=BASH_ENV ;; esac
unset "$_aenv_hook"
if [ -n "${AENV_DISPLACED+set}" ]; then export "$_aenv_hook=$AENV_DISPLACED"; fi
unset AENV_DISPLACED _aenv_hook

# What the profile put before the system's folders stays first, and what it put after them stays last.
_aenv_restore_path() {
    case :$PATH: in *":$1:"*) return ;; esac
    local rest=$PATH: folder before= after= past_system=
    while [ -n "$rest" ]; do
        folder=${rest%%:*} rest=${rest#*:}
        case $folder in /usr/local/sbin | /usr/local/bin | /usr/sbin | /usr/bin | /sbin | /bin) past_system=1 ;; esac
        if [ -z "$past_system" ]; then
            before=$before${folder:+$folder:}
        else
            case :$1: in *":$folder:"*) ;; *) after=$after${folder:+:$folder} ;; esac
        fi
    done
    PATH=$before$1$after
}

_aenv_path=$PATH
if [ -r /etc/profile ]; then . /etc/profile; fi
_aenv_restore_path "$_aenv_path"
unset -f _aenv_restore_path
unset _aenv_path

if [ -r ~/.bash_profile ]; then
    . ~/.bash_profile
elif [ -r ~/.bash_login ]; then
    . ~/.bash_login
elif [ -r ~/.profile ]; then
    . ~/.profile
fi

case $- in *i*) ;; *) if [ -r "${BASH_ENV-}" ]; then . "$BASH_ENV"; fi ;; esac
