# Cross-compiles and links for Apple silicon, with and without libomp. Nothing here can run the result.

# A stand-in for Apple's clang: LLVM's, with the headers and the list of libSystem's symbols that Zig carries.
set_up_apple_clang() {
    system_packages clang lld llvm
    conda_packages macos-python --platform osx-arm64 python=3.12
    conda_packages libomp --platform osx-arm64 llvm-openmp
    pip install -q --target "$work/macos-site" --only-binary :all: --python-version 3.12 --platform macosx_14_0_arm64 numpy
    local libc
    libc=$(python -c 'import ziglang; print(ziglang.__path__[0])')/lib/libc
    mkdir -p "$work/sdk/usr/lib" "$work/bin"
    ln -s "$libc"/include/any-macos-any "$work/sdk/usr/include"
    for name in libSystem libm; do ln -s "$libc/darwin/libSystem.tbd" "$work/sdk/usr/lib/$name.tbd"; done
    ln -s "$(llvm-config --bindir)/llvm-install-name-tool" "$work/bin/install_name_tool"
    cat >"$work/bin/apple-clang" <<SH
#!/bin/sh
case " \$* " in *" -Xpreprocessor -fopenmp "*) ;; *" -fopenmp "*) exit 1 ;; esac
exec clang -target arm64-apple-macos11 -isysroot $work/sdk -fuse-ld=lld -Qunused-arguments "\$@"
SH
    chmod +x "$work/bin/apple-clang"
    export PATH=$work/bin:$PATH
}

# link_for_macos NAME: sets `extension` to the binary, after checking what it leaves to the loader.
link_for_macos() {
    CC=apple-clang LDSHARED="apple-clang -bundle -undefined dynamic_lookup" SETUPTOOLS_EXT_SUFFIX=.cpython-312-darwin.so \
        CFLAGS="-I$work/macos-python/include/python3.12 -I$work/macos-site/numpy/_core/include" build_wheel "$1"
    is_small_enough "$wheel"
    python -m zipfile -e "$wheel" "$work/$1"
    extension=$(echo "$work/$1"/fastops/_core/*.so)
    llvm-objdump --macho --dylibs-used "$extension"

    # Those that the linker found in no library must all be Python's own.
    llvm-nm -m -u "$extension" | awk '/dynamically looked up/ { print $(NF - 3) }' | sort >"$work/undefined"
    llvm-nm -g --defined-only -j "$work/macos-python/bin/python3.12" | sort >"$work/pythons"
    grep -qx _PyModuleDef_Init "$work/undefined"
    if comm -23 "$work/undefined" "$work/pythons" | grep .; then echo "nothing defines that" && exit 1; fi
    llvm-objdump -d --mattr=+dotprod,+i8mm,+bf16 "$extension" >"$work/code"
    for instruction in sdot smmla bfmmla; do grep -qw "$instruction" "$work/code"; done
}

check_macos() {
    fresh_environment macos-tools
    pip install -q build ziglang==0.15.2 # later ones list an architecture that this linker does not know
    set_up_apple_clang

    step "macOS: with libomp"
    FASTOPS_LIBOMP=$work/libomp link_for_macos with-libomp
    llvm-nm -m -u "$extension" | grep "___kmpc_fork_call (from libomp)"
    llvm-objdump --macho --dylibs-used "$extension" | grep -F @rpath/libomp.dylib >/dev/null
    [ -f "$(dirname "$extension")/libomp.dylib" ]

    step "macOS: without libomp"
    link_for_macos without-libomp
    grep "one thread" "$work/without-libomp.log"
}
