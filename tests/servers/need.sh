# shellcheck shell=bash

# need COMMAND PACKAGE: installs the Debian package if the command is missing, or else names it.
need() {
  command -v "$1" >/dev/null && return
  local as_root=()
  [[ $EUID == 0 ]] || as_root=(sudo --non-interactive)
  if command -v apt-get >/dev/null && "${as_root[@]}" true 2>/dev/null; then
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$2" >&2
  else
    echo "$1 is missing: install the package $2, or your system's equivalent" >&2
    exit 1
  fi
}
