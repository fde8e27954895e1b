# Shared by the scripts in this folder, which source it. It moves to the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

build_packages=(
  g++ cmake ninja-build protobuf-compiler
  libbenchmark-dev libboost-dev libcli11-dev libeigen3-dev libfmt-dev libgtest-dev libhwy-dev libprotobuf-dev
  libtbb-dev libutf8proc-dev libzip-dev nlohmann-json3-dev zlib1g-dev
)
# Machine code needs Xbyak, which is packaged for this processor alone.
conda_extras=()
if [[ $(uname -m) == x86_64 ]]; then
  build_packages+=(libxbyak-dev)
  conda_extras+=(xbyak)
fi
test_packages=(libopenmpi-dev openmpi-bin graphviz)
science_packages=(libceres-dev)
sanitizer_packages=(clang-22 libclang-rt-22-dev llvm-22)

is_debian_12() {
  [[ -r /etc/os-release ]] && (. /etc/os-release && [[ ${ID:-} == debian && ${VERSION_ID:-} == 12 ]])
}

# Installs those of the Debian packages that are missing. On another system it only names them.
install_packages() {
  if ! is_debian_12; then
    echo "This is not Debian 12, so nothing is installed. You need your system's equivalents of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "As root, run: apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}" >&2
  # One unreachable source among several need not stop the installation.
  "${as_root[@]}" apt-get update -qq >&2 || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

# For checks and examples only: the product needs no Python.
python=${XDG_CACHE_HOME:-$HOME/.cache}/backflow/python/bin/python
install_python_packages() {
  if [[ ! -x ${python%/*}/pip ]]; then
    install_packages python3-venv
    /usr/bin/python3 -m venv --clear "${python%/bin/*}"
  fi
  "$python" -m pip install --quiet "$@" >&2
}

conda_env=${BACKFLOW_CONDA_ENV:-$PWD/build/conda-env}
install_conda_packages() {
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is not on the PATH" >&2
    return 1
  fi
  local action=create
  [[ ! -d $conda_env/conda-meta ]] || action=install
  micromamba "$action" --yes --quiet --prefix "$conda_env" --file environment.yml "${conda_extras[@]}" >&2
}
in_conda() { micromamba run --prefix "$conda_env" "$@"; }

# Builds the given targets, or all, in build/release or for the `preset`.
build() {
  cmake --preset "${preset:-release}" --log-level=warning >&2 # every time, so that it finds what has been installed since
  cmake --build --preset "${preset:-release}" --target "${@:-all}" >&2
}
