# shellcheck shell=bash
# PostgreSQL, which `offpath bench` runs under hetero-socket.

setup_postgres() {
  has postgres && has initdb && has pgbench && return
  has apt-get || { say "please install PostgreSQL, and put its programs on PATH"; return; }
  local work apt
  mkdir -p "$TOOLS"
  work=$(mktemp -d "$TOOLS/apt.XXXXXX")
  private_apt "$work"
  # By their numbered names, so that they are unpacked even where they are installed.
  local version
  version=$(apt-cache "${apt[@]}" depends postgresql | sed -n 's/.*Depends: postgresql-\([0-9]*\)$/\1/p')
  rm -r "$work"
  unpack "postgresql-$version" "postgresql-client-$version"
  WRAPPED_FROM=usr/lib/postgresql/$version/bin wrap postgres initdb pgbench
}
