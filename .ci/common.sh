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

# conda_packages NAME [OPTION | PACKAGE ...]: installs from conda-forge into $work/NAME.
conda_packages() {
    command -v micromamba >/dev/null || { echo "needs micromamba on the path" >&2 && return 1; }
    micromamba create -y -q -p "$work/$1" -c conda-forge "${@:2}" >/dev/null
}

# build_wheel NAME: builds from the sdist, so that nothing of another target's is left about, and sets `wheel`.
build_wheel() {
    python -m build --outdir "$work/$1" . >"$work/$1.log" 2>&1 || { tail -40 "$work/$1.log" && return 1; }
    wheel=$(echo "$work/$1"/*.whl)
}

is_small_enough() {
    ls -l "$1"
    [ "$(stat -c %s "$1")" -lt 4000000 ]
}
