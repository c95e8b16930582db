# Sourced by .ci/run and tests/slow.

# Installs those of the Debian packages that are missing.
need_packages() {
    local package missing=()
    for package; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    if ((${#missing[@]} > 0)); then
        apt-get update
        DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install \
            --yes --no-remove --no-install-recommends "${missing[@]}"
    fi
}

# Builds the libraries that tests of fabrics preload.
need_standins() {
    need_packages libfabric-dev libibverbs-dev iproute2 util-linux
    local built
    built=$(realpath -m "${CARGO_TARGET_DIR:-target}/standins")
    mkdir -p "$built"
    export STRICT_OFI=$built/strict_ofi.so DMA_BUF=$built/dma_buf.so
    cc -Wall -O1 -g -shared -fPIC -o "$STRICT_OFI" tests/standins/strict_ofi.c -Wl,--version-script=tests/standins/strict_ofi.map
    cc -Wall -shared -fPIC -o "$DMA_BUF" tests/standins/dma_buf.c -libverbs
}

# What tests/softroce-vm needs.
need_guest_tools() {
    need_packages ibverbs-providers iproute2 util-linux kmod cpio xz-utils
    # The guest's kernel and emulator come from apt, whose lists a fresh machine lacks.
    [[ $(apt-cache pkgnames busybox-static) ]] || apt-get update
}
