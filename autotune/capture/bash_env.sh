# Bash reads this file before a script that is being captured. It only tells the tracer which line is running:
# the sandbox is safe without it.
[[ -n ${AUTOTUNE_BASH_ENV:-} ]] && source "$AUTOTUNE_BASH_ENV"

# The tracer treats a program that this machine lacks like any other. It is skipped, or it is the launcher.
command_not_found_handle() { exec "/autotune/missing/$1" "${@:2}"; }

# Before each command, Bash looks for a file whose name holds the line. The tracer sees that system call.
set -o functrace
trap '! [[ -e "/autotune/line/$LINENO ${BASH_LINENO[@]-}|${BASH_SOURCE[0]-}|$BASH_COMMAND" ]]' DEBUG

# The script's own traps are never set, since they clean up after a run that has not happened.
enable -n trap
trap() { :; }
