// Lets Soft-RoCE register the stand-in CUDA driver's descriptors, which are memory files and no true dma-bufs.
// It is preloaded.

#include <infiniband/verbs.h>
#include <sys/mman.h>

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access) {
    void *start = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    return start == MAP_FAILED ? NULL : ibv_reg_mr_iova2(pd, start, len, iova, access);
}
