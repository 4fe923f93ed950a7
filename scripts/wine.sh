#!/bin/sh
# Runs this checkout in a Windows Python under Wine:  scripts/wine.sh FOLDER -m pytest tests/cpu/test_systems.py
# The first call fills FOLDER. It needs micromamba, pip, and Debian's wine, wine64 and gcc-mingw-w64-x86-64-win32.
set -eu
mkdir -p "$1"
folder=$(realpath "$1")
root=$(realpath "$(dirname "$0")/..")
shift
export WINEPREFIX="$folder/prefix" WINEDEBUG=-all WINEPATH="Z:$folder/python/Library/bin"
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase=n,b"  # Wine's own C runtime lacks what NumPy calls

if [ ! -e "$folder/ready" ]; then
    micromamba create --yes --quiet --prefix "$folder/python" --platform win-64 --channel conda-forge python=3.11
    python3 -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        < "$root/pyproject.toml" > "$folder/requirements.txt"
    python3 -m pip install --quiet --no-compile --target "$folder/python/Lib/site-packages" --platform win_amd64 \
        --python-version 3.11 --only-binary :all: -r "$folder/requirements.txt" colorama hypothesis pillow pytest
    # Extensions written in Rust need this library, which Wine 8 lacks.
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$folder/random.def"
    x86_64-w64-mingw32-gcc -shared -o "$folder/python/bcryptprimitives.dll" "$folder/random.def"
    wine winecfg -v win10
    touch "$folder/ready"
fi

export PYTHONPATH="Z:$root/src" PYTHONPYCACHEPREFIX="Z:$folder/bytecode" SPORELING_CACHE="Z:$folder/cache"
# Python under Wine cannot write to a file that the shell has opened, so its output goes through a pipe.
exec bash -o pipefail -c 'wine "$@" < /dev/null 2>&1 | cat' wine "$folder/python/python.exe" "$@"
