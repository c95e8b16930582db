/* What the machine can do with no library in the way. It prints "op bytes microseconds" per size.
 *
 * usage: limits OP BYTES...
 *   line    one way of a flag that two cores pass back and forth
 *   memcpy  a copy between two buffers of one core
 *   socket  one way of a message that two cores pass back and forth over loopback TCP
 *
 * A figure is the median of nine batches, as in peers/mpi_bench.c.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BATCHES = 9 };
static const double BATCH_SECONDS = 0.02;

static struct { _Alignas(128) atomic_long count; } flags[2];
static int sockets[2];
static char *buffers[2];
static long bytes, calls;
static cpu_set_t allowed;

static void require(int holds, const char *what) {
    if (!holds) perror(what), exit(1);
}

static void line(int side) {
    long count = atomic_load_explicit(&flags[side].count, memory_order_relaxed) + 1;
    if (side == 0) atomic_store_explicit(&flags[0].count, count, memory_order_release);
    while (atomic_load_explicit(&flags[!side].count, memory_order_acquire) < count) {}
    if (side == 1) atomic_store_explicit(&flags[1].count, count, memory_order_release);
}

static void copy(int side) {
    if (side == 0) memcpy(buffers[1], buffers[0], bytes);
}

static void exchange(int side) {
    for (int sender = 0; sender < 2; sender++) {
        for (long done = 0; done < bytes;) {
            char *rest = buffers[side] + done;
            long moved = sender == side ? send(sockets[side], rest, bytes - done, MSG_DONTWAIT)
                                        : recv(sockets[side], rest, bytes - done, MSG_DONTWAIT);
            require(moved > 0 || errno == EAGAIN, "socket");
            done += moved > 0 ? moved : 0;
        }
    }
}

static const struct op {
    const char *name;
    void (*call)(int side);
    int messages;
} OPS[] = {{"line", line, 2}, {"memcpy", copy, 1}, {"socket", exchange, 2}}, *op;

static void connect_sides(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t len = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    sockets[0] = socket(AF_INET, SOCK_STREAM, 0);
    require(!bind(listener, (void *)&address, len) && !listen(listener, 1) &&
                !getsockname(listener, (void *)&address, &len) && !connect(sockets[0], (void *)&address, len) &&
                (sockets[1] = accept(listener, NULL, NULL)) >= 0,
            "loopback");
    for (int side = 0; side < 2; side++) setsockopt(sockets[side], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

static void bind_to_core(int side) {
    cpu_set_t own;
    CPU_ZERO(&own);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && side-- == 0) CPU_SET(cpu, &own);
    require(!sched_setaffinity(0, sizeof own, &own), "two cores");
}

static void *other_side(void *unused) {
    bind_to_core(1);
    for (long call = 0; call <= calls; call++) op->call(1);
    return unused;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* The first call waits for the other thread, so it is not timed. */
static double seconds_per_call(void) {
    pthread_t other;
    require(!pthread_create(&other, NULL, other_side, NULL), "thread");
    op->call(0);
    double start = now();
    for (long call = 0; call < calls; call++) op->call(0);
    double seconds = (now() - start) / calls;
    pthread_join(other, NULL);
    return seconds;
}

static int ascending(const void *a, const void *b) {
    double difference = *(const double *)a - *(const double *)b;
    return (difference > 0) - (difference < 0);
}

int main(int argc, char **argv) {
    for (size_t i = 0; argc > 2 && i < sizeof OPS / sizeof *OPS; i++)
        if (!strcmp(argv[1], OPS[i].name)) op = &OPS[i];
    if (!op) {
        fputs("usage: limits line|memcpy|socket BYTES...\n", stderr);
        return 2;
    }
    sched_getaffinity(0, sizeof allowed, &allowed);
    bind_to_core(0);
    connect_sides();
    for (int arg = 2; arg < argc; arg++) {
        bytes = atol(argv[arg]);
        for (int side = 0; side < 2; side++) {
            // On whole pages, since some processors copy slowly between addresses that nearly agree within a page.
            free(buffers[side]);
            require(!posix_memalign((void **)&buffers[side], 4096, bytes), "memory");
            memset(buffers[side], 1, bytes);
        }
        calls = 6;
        calls = BATCH_SECONDS / seconds_per_call() + 1;
        double batches[BATCHES];
        for (int i = 0; i < BATCHES; i++) batches[i] = seconds_per_call();
        qsort(batches, BATCHES, sizeof *batches, ascending);
        printf("%s %ld %.4f\n", op->name, bytes, batches[BATCHES / 2] * 1e6 / op->messages);
    }
}
