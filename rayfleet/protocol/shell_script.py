"""Lines for sh that become the user's shell inside an action. Their arguments become that shell's."""

# It is no login shell, whose profile would replace the PATH that leads to the action's environment.
# ~/.bashrc is wanted, but conda and pyenv put their own Python first in it, so that is undone afterwards.
BECOME_SHELL = """\
case "$SHELL" in *sh) [ -x "$SHELL" ] ;; *) false ;; esac || SHELL=$(command -v bash) || SHELL=/bin/sh
export SHELL
if [ $# = 0 ] && [ -t 0 ] && [ "$VIRTUAL_ENV" ] && [ "${SHELL##*/}" = bash ] && [ -d /dev/fd ]; then
    exec "$SHELL" --rcfile /dev/fd/3 3<<'END'
exec 3<&-
rayfleet_path=$PATH
rayfleet_venv=$VIRTUAL_ENV
[ -r ~/.bashrc ] && . ~/.bashrc
[ "$PATH" = "$rayfleet_path" ] || PATH=$rayfleet_path:$PATH
export VIRTUAL_ENV=$rayfleet_venv
unset rayfleet_path rayfleet_venv
END
fi
exec "$SHELL" "$@"
"""
