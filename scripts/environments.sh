# Sourced by the scripts beside it. What they download is kept in COSPAN_ENVIRONMENTS for the next run.
set -euo pipefail
cd "$(dirname "$0")/.."
environments=${COSPAN_ENVIRONMENTS:-${XDG_CACHE_HOME:-$HOME/.cache}/cospan-environments}
mkdir -p "$environments"
environments=$(realpath "$environments")
unset PYTHONDONTWRITEBYTECODE

# need_debian COMMAND PACKAGE...: installs the packages if the command is missing.
need_debian() {
    command -v "$1" >/dev/null && return
    local sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${@:2}" >/dev/null
}

uv() {
    if [ ! -x "$environments/uv/bin/uv" ]; then
        python3 -m venv "$environments/uv"
        "$environments/uv/bin/pip" install -q uv
    fi
    "$environments/uv/bin/uv" "$@"
}

# Only these files are collected: emulation makes imports slow, and most extras are not installed.
emulated_files() {
    grep -rl --include='test_*.py' mark.emulated tests | sort
}

# install_wheels PLATFORM FOLDER PYTHON_VERSION: the library's dependencies and the test tools, for another system.
install_wheels() {
    uv pip install -q --python-platform "$1" --python-version "$3" --only-binary :all: --target "$2" \
        -r pyproject.toml --extra mpc pytest hypothesis
}
