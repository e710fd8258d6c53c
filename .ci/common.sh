# Shared by .ci/run and .ci/portability. They need Debian or Ubuntu for the system packages.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

step() { printf '\n== %s (%d s in)\n' "$*" "$SECONDS"; }

system_packages() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# fresh_environment NAME [PYTHON]: makes a virtual environment and puts it first on the path.
fresh_environment() {
    "${2:-python3}" -m venv "$work/$1"
    export PATH="$work/$1/bin:$PATH"
    hash -r
}
