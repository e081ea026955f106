# .ci/run and .ci/extended share these functions.

python_of() {
    local candidate
    for candidate in "python$1" "$(pyenv root 2>/dev/null)"/versions/"$1".*/bin/python; do
        "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null && return
    done
    echo "Python $1 is not installed." >&2
    return 1
}

# This installs only the dependencies, since two builds of the project at once would share its egg-info.
make_second_lane() {
    "$(python_of 3.12)" -m venv "$1"
    "$1/bin/pip" install -q uv
    "$1/bin/uv" pip install -q --python "$1" --compile-bytecode torch==2.11.0 \
        -r pyproject.toml --extra test --extra muon --extra simulate
}

# The Slurm and browser tests skip without these.
install_programs() {
    hash slurmctld slurmd srun munged chromium cc 2>/dev/null && return
    sudo=$([[ $EUID == 0 ]] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        slurmctld slurmd slurm-client munge chromium gcc libc6-dev >/dev/null
}
