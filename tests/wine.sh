#!/usr/bin/env bash
# Runs pytest, with these arguments, on Windows' Python under Wine. `make wine` calls it.
# It needs uv, micromamba, and Debian's wine, wine64 and binutils-mingw-w64-x86-64.
set -euo pipefail

folder="$PWD/build/wine"
packages="$folder/python/Lib/site-packages"
export WINEPREFIX="$folder/prefix" WINEDEBUG=-all
# NumPy needs functions that Wine's own C runtime lacks, and conda-forge's Python brings Microsoft's.
export WINEDLLOVERRIDES="ucrtbase=n,b"

install() {
    uv pip install --quiet --target "$packages" --python-version 3.11 \
        --python-platform x86_64-pc-windows-msvc "$@"
}

# Wheels that are built with Rust import ProcessPrng from a library that Wine 8 lacks.
add_process_prng() {
    printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$folder/prng.def"
    x86_64-w64-mingw32-as /dev/null -o "$folder/empty.o"
    x86_64-w64-mingw32-ld --shared -e 0 "$folder/empty.o" "$folder/prng.def" \
        -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
}

# As it starts, distributed waits until time.time() repeats a value. On Windows that clock ticks 64
# times a second, but under Wine it never repeats. And under Wine, an idle event loop sometimes
# misses a wake-up from another thread, which would leave Zarr waiting, so each loop polls too.
adapt_python() {
    cat >"$packages/sitecustomize.py" <<'END'
import asyncio, functools, time
time.time = functools.partial(lambda exact: exact() * 64 // 1 / 64, time.time)

def poll(loop):
    loop.call_later(0.05, poll, loop)
    return loop

asyncio.new_event_loop = lambda plain=asyncio.new_event_loop: poll(plain())
END
}

if [ ! "$folder/.ready" -nt pyproject.toml ]; then
    rm -rf "$folder"
    mkdir -p "$folder"
    micromamba create --quiet --yes --prefix "$folder/python" --platform win-64 -c conda-forge python=3.11
    install --only-binary :all: -r pyproject.toml --extra dev
    wineboot --init
    add_process_prng
    touch "$folder/.ready"
fi
install --no-deps --reinstall .
adapt_python

# PyTorch's OpenMP asks for a processor topology that Wine does not give.
export KMP_AFFINITY=disabled OPENBLAS_NUM_THREADS=1
# Under Wine, Python cannot start if one of its standard streams is a file, so all three are pipes.
: | wine "$folder/python/python.exe" -m pytest "$@" 2>&1 | cat
