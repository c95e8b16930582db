// A layer over libfabric's `tcp` provider that demands what only hardware does, and aborts if that is not honoured.
// It is preloaded, and answers to the provider names `strict` and `efa`.
//
// It wants FI_CONTEXT2, and regions that are local, bound to the endpoint, and known by address and by its own keys.
// Its limits are small, it refuses operations at random and while its queue is full, and it shuffles completions.
//
//   STRICT_NICS  how many NICs it shows, as nic0, nic1 and so on (2)
//   STRICT_LOST  a folder: a NIC whose name is a file there takes operations, and does nothing until that is gone
//   STRICT_POOR  if set, no memory can be locked
//   STRICT_HMEM  if set, it offers FI_HMEM, and takes a GPU's memory that the processor can reach

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST = 12000, INJECT = 96, TRANSMITS = 24, RECEIVES = 8, FULL = 12, SCRIBBLE = 0xa5 };
enum { MODES = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR | FI_MR_ENDPOINT };

#define DEMAND(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "strict layer: broken demand: %s\n", #condition), abort()))
#define REAL(function, version) ((typeof(&function))dlvsym(dlopen("libfabric.so.1", RTLD_NOW), #function, version))

struct operation {
    struct fi_context2 real_context;
    unsigned char *context;
    bool is_receive, is_complete;
    size_t len;
    int error;
};

// Each object's table of functions is a copy that lies in here, which is how its NIC is found.
struct nic {
    pthread_mutex_t lock;
    char name[FI_NAME_MAX];
    unsigned seed, regions, keys;
    size_t queue_size;
    bool is_refusing;
    struct operation operations[TRANSMITS + RECEIVES];
    struct fi_ops_fabric fabric, *real_fabric;
    struct fi_ops_domain domain, *real_domain;
    struct fi_ops_mr mr, *real_mr;
    struct fi_ops_cq cq, *real_cq;
    struct fi_ops endpoint, *real_endpoint;
    struct fi_ops_msg msg, *real_msg;
    struct fi_ops_rma rma, *real_rma;
};

#define NIC(table, field) ((struct nic *)((char *)(table) - offsetof(struct nic, field)))
#define TAKE_OVER(nic, field, table) ((nic)->real_##field = (table), (nic)->field = *(table), (table) = &(nic)->field)
#define LOCK(which) \
    __attribute__((cleanup(unlock))) struct nic *held = (which); \
    pthread_mutex_lock(&held->lock)

static void unlock(struct nic **nic) { pthread_mutex_unlock(&(*nic)->lock); }

static bool is_lost(struct nic *nic) {
    char path[4096], *folder = getenv("STRICT_LOST");
    return folder && snprintf(path, sizeof path, "%s/%s", folder, nic->name) > 0 && access(path, F_OK) == 0;
}

static unsigned count(struct nic *nic, bool receives, bool complete) {
    unsigned total = 0;
    for (struct operation *it = nic->operations; it < nic->operations + TRANSMITS + RECEIVES; it++)
        total += it->context && it->is_receive == receives && it->is_complete == complete;
    return total;
}

static unsigned held_back(struct nic *nic) { return count(nic, false, true) + count(nic, true, true); }

// Regions. A key holds the region's address, since `tcp` wants offsets.

struct region {
    struct fid_mr mr, *real;
    struct nic *nic;
    char *start;
    size_t len;
    uint64_t access;
    bool is_bound, is_enabled;
};

static int region_close(struct fid *fid) {
    struct region *region = (struct region *)fid;
    LOCK(region->nic);
    region->nic->regions -= region->is_bound;
    // It is never freed, so that a stale descriptor shows.
    region->is_enabled = false;
    return fi_close(&region->real->fid);
}

static int region_bind(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    struct region *region = (struct region *)fid;
    LOCK(region->nic);
    DEMAND(endpoint->ops == &region->nic->endpoint && flags == 0 && !region->is_bound);
    region->is_bound = true;
    region->nic->regions++;
    return 0;
}

static int region_control(struct fid *fid, int command, void *argument) {
    struct region *region = (struct region *)fid;
    DEMAND(command == FI_ENABLE && !argument && region->is_bound);
    region->mr.key = region->real->key;
    region->is_enabled = true;
    return 0;
}

static int regattr(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **mr) {
    static struct fi_ops ops = {sizeof ops, .close = region_close, .bind = region_bind, .control = region_control};
    struct nic *nic = NIC(((struct fid_domain *)domain)->mr, mr);
    LOCK(nic);
    DEMAND(attr->iov_count == 1 && attr->mr_iov->iov_len > 0 && attr->offset == 0);
    DEMAND(attr->iface == FI_HMEM_SYSTEM || (attr->iface == FI_HMEM_CUDA && getenv("STRICT_HMEM")));
    if (getenv("STRICT_POOR")) return -FI_ENOMEM;
    struct region *region = malloc(sizeof *region);
    *region = (struct region){{{FI_CLASS_MR, NULL, &ops}, region, FI_KEY_NOTAVAIL}, NULL, nic,
                              attr->mr_iov->iov_base, attr->mr_iov->iov_len, attr->access, false};
    struct fi_mr_attr real[2] = {*attr};
    real->iface = FI_HMEM_SYSTEM;
    real->requested_key = (uint64_t)region->start << 16 | (nic->keys++ & 0xffff);
    *mr = &region->mr;
    return nic->real_mr->regattr(domain, real, flags, &region->real);
}

// Operations

static bool refuses(struct nic *nic) {
    return nic->is_refusing |= held_back(nic) >= FULL || rand_r(&nic->seed) % 8 == 0;
}

static struct operation *begin(struct nic *nic, const void *start, size_t len, struct region *region,
                               uint64_t access, void *context) {
    DEMAND(region && region->nic == nic && region->is_enabled && region->access & access);
    DEMAND((char *)start >= region->start && (char *)start + len <= region->start + region->len);
    DEMAND(len <= LONGEST && context);
    bool is_receive = access == FI_RECV;
    if (refuses(nic) || count(nic, is_receive, false) + count(nic, is_receive, true) == (is_receive ? RECEIVES : TRANSMITS))
        return NULL;
    DEMAND(count(nic, false, false) + count(nic, true, false) + held_back(nic) < nic->queue_size);
    struct operation *unused = NULL;
    for (struct operation *it = nic->operations; it < nic->operations + TRANSMITS + RECEIVES; it++) {
        DEMAND(!it->context || labs(it->context - (unsigned char *)context) >= (long)sizeof(struct fi_context2));
        if (!it->context) unused = it;
    }
    *unused = (struct operation){.context = memset(context, SCRIBBLE, sizeof(struct fi_context2)), is_receive};
    return unused;
}

static ssize_t posted(struct operation *operation, ssize_t status) {
    if (status) operation->context = NULL;
    return status;
}

static ssize_t receive(struct fid_ep *ep, void *start, size_t len, void *desc, fi_addr_t peer, void *context) {
    LOCK(NIC(ep->msg, msg));
    struct operation *it = begin(held, start, len, desc, FI_RECV, context);
    return it ? posted(it, held->real_msg->recv(ep, start, len, NULL, peer, it)) : -FI_EAGAIN;
}

static ssize_t transmit(struct fid_ep *ep, const void *start, size_t len, void *desc, fi_addr_t peer, void *context) {
    LOCK(NIC(ep->msg, msg));
    struct operation *it = begin(held, start, len, desc, FI_SEND, context);
    if (!it) return -FI_EAGAIN;
    if (is_lost(held)) return it->is_complete = true, 0;
    return posted(it, held->real_msg->send(ep, start, len, NULL, peer, it));
}

static ssize_t inject(struct fid_ep *ep, const void *start, size_t len, fi_addr_t peer) {
    LOCK(NIC(ep->msg, msg));
    DEMAND(len <= INJECT);
    if (refuses(held)) return -FI_EAGAIN;
    return is_lost(held) ? 0 : held->real_msg->inject(ep, start, len, peer);
}

static ssize_t transfer(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags, uint64_t access) {
    LOCK(NIC(ep->rma, rma));
    DEMAND(message->iov_count == 1 && message->rma_iov_count == 1 && flags & FI_COMPLETION);
    DEMAND(access == FI_READ || flags & FI_DELIVERY_COMPLETE);
    const struct iovec *local = message->msg_iov;
    struct operation *it = begin(held, local->iov_base, local->iov_len, *message->desc, access, message->context);
    if (!it) return -FI_EAGAIN;
    if (is_lost(held)) return it->is_complete = true, it->error = FI_EIO, 0;
    struct fi_rma_iov remote = *message->rma_iov;
    remote.addr -= remote.key >> 16;
    struct fi_msg_rma real = {local, NULL, 1, message->addr, &remote, 1, it, 0};
    return posted(it, (access == FI_READ ? held->real_rma->readmsg : held->real_rma->writemsg)(ep, &real, flags));
}

static ssize_t readmsg(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    return transfer(ep, message, flags, FI_READ);
}

static ssize_t writemsg(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    return transfer(ep, message, flags, FI_WRITE);
}

// Completions

static void complete(struct nic *nic, struct operation *operation, size_t len, int error) {
    if (operation < nic->operations || operation >= nic->operations + TRANSMITS + RECEIVES) return;
    operation->is_complete = true;
    operation->len = len;
    operation->error = error;
}

static void *release(struct operation *operation) {
    unsigned char *context = operation->context;
    for (size_t index = 0; index < sizeof(struct fi_context2); index++) DEMAND(context[index] == SCRIBBLE);
    operation->context = NULL;
    return context;
}

static ssize_t cq_read(struct fid_cq *cq, void *entries, size_t most) {
    LOCK(NIC(cq->ops, cq));
    // That is the provider itself, in its `fi_trywait`.
    if (most == 0) return held->real_cq->read(cq, entries, 0);
    held->is_refusing = false;
    if (is_lost(held)) return -FI_EAGAIN;
    struct fi_cq_msg_entry entry, *out = entries;
    ssize_t status;
    while ((status = held->real_cq->read(cq, &entry, 1)) == 1) complete(held, entry.op_context, entry.len, 0);
    struct fi_cq_err_entry failure[2] = {0};
    if (status == -FI_EAVAIL && held->real_cq->readerr(cq, failure, 0) == 1)
        complete(held, failure->op_context, 0, failure->err);

    size_t given = 0, first = rand_r(&held->seed);
    for (size_t step = 0; step < TRANSMITS + RECEIVES && given < most; step++) {
        struct operation *it = &held->operations[(first + 7 * step) % (TRANSMITS + RECEIVES)];
        if (!it->context || !it->is_complete || rand_r(&held->seed) % 4 == 0) continue;
        if (it->error) return given ? (ssize_t)given : -FI_EAVAIL;
        out[given++] = (struct fi_cq_msg_entry){release(it), 0, it->len};
    }
    return given ? (ssize_t)given : -FI_EAGAIN;
}

static ssize_t cq_readerr(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
    LOCK(NIC(cq->ops, cq));
    DEMAND(flags == 0 && entry->err_data_size == 0);
    for (struct operation *it = held->operations; it < held->operations + TRANSMITS + RECEIVES; it++)
        if (it->context && it->is_complete && it->error) return entry->err = it->error, entry->op_context = release(it), 1;
    return -FI_EAGAIN;
}

static int trywait(struct fid_fabric *fabric, struct fid **fids, int len) {
    LOCK(NIC(fabric->ops, fabric));
    return held_back(held) || is_lost(held) ? -FI_EAGAIN : held->real_fabric->trywait(fabric, fids, len);
}

// Opening and closing

static int endpoint_close(struct fid *fid) {
    LOCK(NIC(fid->ops, endpoint));
    return held->regions ? -FI_EBUSY : held->real_endpoint->close(fid);
}

// Turns an answer of ours back into the provider's.
static void restore(struct fi_info *info) {
    struct fi_info *real = (struct fi_info *)info->handle;
    *info->domain_attr = *real->domain_attr;
    info->domain_attr->name = strdup(real->domain_attr->name);
    *info->tx_attr = *real->tx_attr;
    *info->rx_attr = *real->rx_attr;
    *info->ep_attr = *real->ep_attr;
    info->caps = real->caps;
    info->mode = real->mode;
    info->handle = NULL;
}

static int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
    struct nic *nic = NIC(domain->ops, domain);
    int status = nic->real_domain->endpoint(domain, info, ep, context);
    // The provider opens endpoints of its own through here too.
    if (status || info->ep_attr->type != FI_EP_RDM) return status;
    TAKE_OVER(nic, endpoint, (*ep)->fid.ops);
    TAKE_OVER(nic, msg, (*ep)->msg);
    TAKE_OVER(nic, rma, (*ep)->rma);
    nic->endpoint.close = endpoint_close;
    // Any other call crashes.
    nic->msg = (struct fi_ops_msg){sizeof nic->msg, .recv = receive, .send = transmit, .inject = inject};
    nic->rma = (struct fi_ops_rma){sizeof nic->rma, .readmsg = readmsg, .writemsg = writemsg};
    return 0;
}

static int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context) {
    struct nic *nic = NIC(domain->ops, domain);
    DEMAND(attr->format == FI_CQ_FORMAT_MSG);
    nic->queue_size = attr->size;
    int status = nic->real_domain->cq_open(domain, attr, cq, context);
    if (status) return status;
    TAKE_OVER(nic, cq, (*cq)->ops);
    nic->cq.read = cq_read;
    nic->cq.readerr = cq_readerr;
    return 0;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    struct nic *nic = NIC(fabric->ops, fabric);
    snprintf(nic->name, sizeof nic->name, "%s", info->domain_attr->name);
    restore(info);
    int status = nic->real_fabric->domain(fabric, info, domain, context);
    if (status) return status;
    TAKE_OVER(nic, domain, (*domain)->ops);
    TAKE_OVER(nic, mr, (*domain)->mr);
    nic->domain.cq_open = cq_open;
    nic->domain.endpoint = endpoint_open;
    nic->mr.regattr = regattr;
    return 0;
}

static char *real_provider;

static bool is_ours(const char *provider) { return provider && (!strcmp(provider, "strict") || !strcmp(provider, "efa")); }

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    bool wraps = is_ours(attr->prov_name);
    if (wraps) attr->prov_name = strdup(real_provider);
    int status = REAL(fi_fabric, "FABRIC_1.1")(attr, fabric, context);
    if (status || !wraps) return status;
    struct nic *nic = calloc(1, sizeof *nic);
    nic->lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    TAKE_OVER(nic, fabric, (*fabric)->ops);
    nic->fabric.domain = domain_open;
    nic->fabric.trywait = trywait;
    return 0;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **list) {
    typeof(&fi_getinfo) getinfo = REAL(fi_getinfo, "FABRIC_1.3");
    typeof(&fi_dupinfo) dupinfo = REAL(fi_dupinfo, "FABRIC_1.3");
    if (!hints || !is_ours(hints->fabric_attr->prov_name)) return getinfo(version, node, service, flags, hints, list);
    if (!(hints->mode & FI_CONTEXT2) || (hints->domain_attr->mr_mode & MODES) != MODES) return -FI_ENODATA;
    if (hints->caps & FI_HMEM && !getenv("STRICT_HMEM")) return -FI_ENODATA;

    struct fi_info *wanted = dupinfo(hints), *real;
    wanted->caps &= ~FI_HMEM;
    wanted->domain_attr->mr_mode = 0;
    wanted->fabric_attr->prov_name = "tcp";
    int status = getinfo(version, "127.0.0.1", NULL, FI_SOURCE, wanted, &real);
    if (status) return status;
    real_provider = real->fabric_attr->prov_name;
    *list = NULL;
    for (int number = getenv("STRICT_NICS") ? atoi(getenv("STRICT_NICS")) : 2; number--;) {
        struct fi_info *info = dupinfo(real);
        DEMAND(asprintf(&info->domain_attr->name, "nic%d", number) > 0);
        info->fabric_attr->prov_name = strdup(hints->fabric_attr->prov_name);
        info->handle = (fid_t)real;
        info->caps |= hints->caps & FI_HMEM;
        info->mode = FI_CONTEXT2;
        info->domain_attr->mr_mode = MODES;
        info->ep_attr->max_msg_size = LONGEST;
        info->tx_attr->inject_size = INJECT;
        info->tx_attr->size = TRANSMITS;
        info->rx_attr->size = RECEIVES;
        info->tx_attr->msg_order = info->rx_attr->msg_order = 0;
        info->next = *list;
        *list = info;
    }
    return 0;
}
