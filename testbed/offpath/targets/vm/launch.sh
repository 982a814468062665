#!/busybox/sh
# shellcheck shell=dash
# Usage: /launch FOLDER
#
# Runs FOLDER/run in the background, and leaves its `pid` and at last its `status` there.
# The second setsid forks. Unlike `&`, that does not make the program ignore SIGINT.
cd "$1" || exit
# shellcheck disable=SC2016
exec setsid setsid sh -c 'sh ./run; echo $? >status' </dev/null >/dev/console 2>&1
