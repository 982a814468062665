# shellcheck shell=sh
# So that `offpathd status` finds the service.
export OFFPATH_STATE_DIR=/run/offpath
