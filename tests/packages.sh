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

# What the features `rdma` and `rdma-linked` need to build.
need_verbs_bindings() {
    need_packages cmake make libclang-14-dev pkg-config libibverbs-dev librdmacm-dev
    # rdma-sys does not build with libclang 16 or later.
    export LIBCLANG_PATH=/usr/lib/llvm-14/lib
}

# What tests/softroce-vm needs.
need_guest_tools() {
    need_packages ibverbs-providers iproute2 util-linux kmod cpio xz-utils
    # The guest's kernel and emulator come from apt, whose lists a fresh machine lacks.
    [[ $(apt-cache pkgnames busybox-static) ]] || apt-get update
}
