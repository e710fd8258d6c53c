# Cross-builds the wheel for Windows, and tests it in a Windows Python under wine. It needs x86-64.

# Sets `windows` to a command that runs that Python, which has the test suite's packages, PyTorch and transformers.
set_up_wine() {
    system_packages wine wine64 dataset-fashion-mnist
    conda_packages windows-python --platform win-64 python=3.12
    local home=$work/windows-python
    # uv, unlike pip, reads the dependencies' markers as the other system would.
    uv pip install -q --target "$home/Lib/site-packages" --python-platform windows --python-version 3.12 \
        --only-binary :all: -r pyproject.toml --extra test pip torch==2.13.0 sentence-transformers transformers

    # Wine 8 lacks some of Windows. Microsoft's C library, which conda brings, has the functions that NumPy calls.
    # Its C++ library must go with it, or each exception in PyTorch or ONNX Runtime damages the heap.
    # Intel's OpenMP asks about NUMA unless it binds no threads. Python does without WMI and CopyFile2.
    # Links are only pretended, and sockets refuse a very long timeout.
    # Packages in Rust want a random number from a DLL that is not there.
    local cxx=msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait
    windows=$work/windows
    cat >"$windows" <<SH
#!/bin/sh
export WINEPREFIX=$work/wine WINEDEBUG=-all WINEPATH=Z:$home/Library/bin KMP_AFFINITY=disabled
export WINEDLLOVERRIDES="mscoree,mshtml=;winedbg.exe=d;ucrtbase,concrt140,vcruntime140,vcruntime140_1,$cxx=n,b"
export HF_HUB_DISABLE_SYMLINKS=1 HF_HUB_DOWNLOAD_TIMEOUT=900 HF_HUB_ETAG_TIMEOUT=900
unset PYTHONDONTWRITEBYTECODE
[ "\$1" = --set-up ] && exec wine winecfg -v win10
exec wine $home/python.exe "\$@"
SH
    chmod +x "$windows"
    "$windows" --set-up
    ln -s /usr "$work/wine/drive_c/usr" # for the data set
    rm "$home/DLLs/_wmi.pyd"
    printf 'import _winapi\ndel _winapi.CopyFile2\n' >"$home/Lib/sitecustomize.py"
    "$mingw-gcc" -shared -x c - -o "$work/wine/drive_c/windows/system32/bcryptprimitives.dll" -lbcrypt <<'C'
#include <windows.h>
#include <bcrypt.h>
__declspec(dllexport) BOOL ProcessPrng(BYTE *bytes, SIZE_T count) {
    return BCryptGenRandom(NULL, bytes, (ULONG)count, BCRYPT_USE_SYSTEM_PREFERRED_RNG) == 0;
}
C
}

# Python under wine starts only if its streams are pipes, and hangs after a crash.
on_windows() { (cd "$work" && true | timeout 2h "$windows" "$@" 2>&1 | cat); }

check_windows() {
    fresh_environment windows-tools
    pip install -q build uv wheel
    conda_packages mingw gcc_impl_win-64 # it links the C library that Python does, unlike Debian's
    local mingw=$work/mingw/bin/x86_64-w64-mingw32 home=$work/windows-python
    set_up_wine

    printf '[build_ext]\nlibraries = python312\nlibrary_dirs = %s\n' "$home/libs" >"$work/windows.cfg"
    CC=$mingw-gcc LDSHARED="$mingw-gcc -shared" CFLAGS="-I$home/include -I$home/Lib/site-packages/numpy/_core/include" \
        SETUPTOOLS_EXT_SUFFIX=.cp312-win_amd64.pyd DIST_EXTRA_CONFIG=$work/windows.cfg build_wheel for-windows
    wheel=$work/for-windows/$(wheel tags --remove --python-tag cp312 --abi-tag cp312 --platform-tag win_amd64 "$wheel")
    is_small_enough "$wheel"
    on_windows -m pip install -q --no-index "Z:$wheel"
    "$mingw-objdump" -p "$home"/Lib/site-packages/fastops/_core/*.pyd | sed -n 's/.*DLL Name: //p' >"$work/needed"
    grep -q python312.dll "$work/needed"
    if grep -vxE 'KERNEL32.dll|python312.dll|api-ms-win-.*' "$work/needed"; then echo "needs that DLL" && exit 1; fi

    step "Windows: digits, and files from and to Linux"
    on_windows -c "import fastops; fastops.show_config()" | tee "$work/config"
    grep -q "forms built: avx512_vnni, avx512_int8, avx512_int16, avx512_bf16, avx_vnni, avx2_int8, avx2_int16" "$work/config"
    on_windows "Z:$checkout/examples/digits.py" | grep "held-out accuracy"
    pip install -q ".[onnx,sklearn]" matplotlib pytest
    local exchange=$checkout/tests/support/exchange.py
    python "$exchange" write "$work/from-linux"
    on_windows "Z:$exchange" read "Z:$work/from-linux"
    on_windows "Z:$exchange" write "Z:$work/from-windows"
    python "$exchange" read "$work/from-windows"

    step "Windows: the tests, and what they skip"
    on_windows -m pytest -q -n 2 -p no:cacheprovider "Z:$checkout/tests"

    step "Windows: the speed of training steps"
    python benchmarks/systems.py "$windows" 2> >(cat >&2)
}
