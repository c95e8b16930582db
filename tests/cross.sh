# Sourced after packages.sh: what it takes to build for other systems, and to run the results here.

WINDOWS=x86_64-pc-windows-gnu ARM=aarch64-unknown-linux-gnu MACOS=aarch64-apple-darwin
tools=${XDG_CACHE_HOME:-$HOME/.cache}/rankwire
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
export WINEPREFIX=$tools/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml='

# Compiles a target's standard library from source, where rustup cannot download it.
build_standard_library() {
    local sysroot work library part
    sysroot=$(rustc --print sysroot) work=$tools/std
    library=$sysroot/lib/rustlib/src/rust/library
    if [[ ! -d $library ]]; then
        micromamba create -q -y -p "$work/source" -c conda-forge --no-deps "rust-src=$(rustc -V | cut -d' ' -f2)"
        cp -a "$work/source/lib/rustlib/src" "$sysroot/lib/rustlib/"
    fi
    [[ -d $work/empty ]] || cargo new --quiet --lib --vcs none "$work/empty"
    (
        cd "$work/empty"
        export RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zforce-unstable-if-unmarked CARGO_TARGET_DIR=$work/target
        cargo build --quiet --release --target "$1" -Zbuild-std=std,panic_abort,test
        mkdir -p "$work/$1/lib"
        find "$work/target/$1/release/deps" -name 'lib*.r*' ! -name 'libempty*' -exec cp -t "$work/$1/lib" {} +
        [[ $1 != *-windows-gnu ]] || for part in rsbegin rsend; do
            rustc -O --target "$1" --emit obj -o "$work/$1/lib/$part.o" "$library/rtstartup/$part.rs"
        done
    )
    mv "$work/$1" "$sysroot/lib/rustlib/"
}

need_target() {
    [[ -d $(rustc --print sysroot)/lib/rustlib/$1 ]] || rustup target add "$1" || build_standard_library "$1"
}

need_windows_compiler() {
    need_packages gcc-mingw-w64-x86-64-win32
    need_target $WINDOWS
}

need_wine() {
    need_windows_compiler
    need_packages wine wine64 iproute2 util-linux
    local library=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
    [[ ! -e $library ]] || return 0
    mkdir -p "$WINEPREFIX"
    tests/isolated sh -c 'wine wineboot -i && wineserver -w'
    x86_64-w64-mingw32-gcc -shared -o "$library" tests/standins/process_prng.c -ladvapi32
}

need_arm() {
    need_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user cpio iproute2 util-linux
    need_target $ARM
}

# Zig compiles C for macOS, and links, without Apple's SDK.
need_macos_compiler() {
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
    [[ -x $tools/zig/bin/cargo-zigbuild ]] || { python3 -m venv "$tools/zig" && "$tools/zig/bin/pip" install --quiet cargo-zigbuild; }
    need_target $MACOS
}

# Usage: for_macos zigbuild|clippy ARG...
for_macos() {
    PATH=$tools/zig/bin:$PATH cargo-zigbuild "$1" --target $MACOS "${@:2}"
}
