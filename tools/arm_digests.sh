#!/usr/bin/env bash
# Runs `bitforbit doctor`, and the tests of other known digests, on an emulated 64-bit Arm processor:
#     tools/arm_digests.sh UV FOLDER
# It needs Debian 12's apt, installs nothing outside FOLDER, and takes about a quarter of an hour.
# That checks arithmetic and code generation, but not Arm's memory order.
set -euo pipefail
uv=$(realpath "$1")
mkdir -p "$2"
folder=$(realpath "$2")
project=$(realpath "$(dirname "$0")/..")

unpack() { # ARCHITECTURE PACKAGE...
    local state=$folder/apt-$1
    local options=(-qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o "Dir::State::Lists=$state/lists"
        -o "Dir::Cache=$state" -o Dir::State::status=/dev/null -o Debug::NoLocking=1)
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --yes --download-only --no-install-recommends "${@:2}"
    for package in "$state"/archives/*.deb; do dpkg --extract "$package" "$folder/$1"; done
}

host=$(dpkg --print-architecture)
unpack "$host" qemu-user-static
unpack arm64 python3.11 libstdc++6 libgomp1 zlib1g
"$uv" pip install --quiet --target "$folder/site" --python-version 3.11 --python-platform aarch64-manylinux_2_34 \
    --requirements "$project/pyproject.toml" pytest mpmath

# LLVM would read the real processor's features from /proc.
export NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+aes,+crc,+fp-armv8,+lse,+neon,+sha2
export PYTHONPATH=$project/src:$folder/site BITFORBIT_CACHE=$folder/cache
python() {
    "$folder/$host/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "$folder/arm64" "$folder/arm64/usr/bin/python3.11" "$@"
}
python -m bitforbit doctor
cd "$project/tests"
python -m pytest -m 'not gpu' -k '(golden or first_release or released_digests) and not (cuda or emulated or full_size)' \
    core/test_functions.py softmax/test_sampling.py brain/connectome/test_synthetic.py \
    brain/graded/test_equals_reference.py brain/screens/test_ignition.py
