/* A libibverbs.so.1 whose queue pairs follow a list of cables.
 *
 * As the real one does, it lists the adapters in /sys/class/infiniband that have their file in /dev/infiniband. The file
 * named by STANDIN_CABLES has a line "LID GID NETWORK" for each port of each node. Work succeeds if the peer's address
 * is on the sender's network. No byte leaves the process: a read returns what the queue pair last wrote.
 *
 * A write of 16 KiB or more takes the time that the port's rate asks for, or that of its file `really`, in Gb/s.
 *
 * Registering locks nothing, and obeys the memlock limit and CAP_IPC_LOCK as the kernel would.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <glob.h>
#include <infiniband/verbs.h>
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { LINE = 256, MOST_DEVICES = 256 };
#define NEW(type) ((type *)calloc(1, sizeof(type)))

struct completions { struct ibv_cq cq; long posted, polled; struct { struct ibv_wc wc; double at; } *done; double busy; };
struct pair { struct ibv_qp qp; int reaches; void *written; double gigabits; };

static char *first_line(const char *folder, const char *name, char *line) {
    char path[2 * LINE];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "r");
    if (!file || !fgets(line, LINE, file)) line[0] = 0;
    if (file) fclose(file);
    line[strcspn(line, "\n")] = 0;
    return line;
}

static char *of_port(struct ibv_context *context, const char *name, char *line) {
    char folder[2 * LINE];
    snprintf(folder, sizeof folder, "/sys/class/infiniband/%s/ports/1", context->device->name);
    return first_line(folder, name, line);
}

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **devices = calloc(MOST_DEVICES + 1, sizeof *devices);
    char line[LINE], file[LINE];
    glob_t found = {0};
    if (access("/sys/class/infiniband_verbs", F_OK)) return errno = ENOSYS, NULL;
    glob("/sys/class/infiniband_verbs/uverbs*", 0, NULL, &found);
    *count = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        sprintf(file, "/dev/infiniband/%s", basename(found.gl_pathv[i]));
        if (access(file, F_OK)) continue;
        strcpy((devices[(*count)++] = NEW(struct ibv_device))->name, first_line(found.gl_pathv[i], "ibdev", line));
    }
    return devices;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *out) {
    struct completions *queue = (void *)cq;
    if (queue->polled == queue->posted || queue->done[queue->polled % cq->cqe].at > now()) return 0;
    *out = queue->done[queue->polled++ % cq->cqe].wc;
    return 1;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **bad) {
    struct pair *pair = (void *)qp;
    struct completions *queue = (void *)qp->send_cq;
    void *local = (void *)work->sg_list->addr;
    size_t length = work->sg_list->length;
    if (qp->state != IBV_QPS_RTS) return EINVAL;
    if (queue->posted - queue->polled == queue->cq.cqe) return ENOMEM;
    if (length >= 16 << 10) queue->busy = (queue->busy > now() ? queue->busy : now()) + length * 8 / 1e9 / pair->gigabits;
    else if (pair->reaches && work->opcode == IBV_WR_RDMA_WRITE) pair->written = memcpy(malloc(length), local, length);
    if (pair->written && work->opcode == IBV_WR_RDMA_READ) memcpy(local, pair->written, length);
    queue->done[queue->posted % queue->cq.cqe].at = queue->busy;
    queue->done[queue->posted++ % queue->cq.cqe].wc =
        (struct ibv_wc){.wr_id = work->wr_id, .status = pair->reaches ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR};
    return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = NEW(struct ibv_context);
    *context = (struct ibv_context){.device = device, .ops = {.poll_cq = poll_cq, .post_send = post_send}};
    return context;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *domain = NEW(struct ibv_pd);
    domain->context = context;
    return domain;
}

const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
int ibv_close_device(struct ibv_context *context) { return 0; }
int ibv_dealloc_pd(struct ibv_pd *domain) { return 0; }
int ibv_dereg_mr(struct ibv_mr *region) { return 0; }

static int may_lock(size_t length) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    struct rlimit limit;
    char line[LINE];
    syscall(SYS_capget, &header, sets);
    getrlimit(RLIMIT_MEMLOCK, &limit);
    int in_first_user_namespace = strstr(first_line("/proc/self", "uid_map", line), "4294967295") != NULL;
    return length <= limit.rlim_cur || (sets[0].effective & 1 << CAP_IPC_LOCK && in_first_user_namespace);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *address, size_t length, int access) {
    char line[LINE];
    int is_efa = !strcmp(of_port(domain->context, "link_layer", line), "Unknown");
    if (is_efa && access & IBV_ACCESS_REMOTE_ATOMIC) return errno = EOPNOTSUPP, NULL;
    return may_lock(length) ? NEW(struct ibv_mr) : (errno = ENOMEM, NULL);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t length, uint64_t at, int fd, int access) {
    return errno = EBADF, NULL; /* how an adapter that supports it answers the test for support */
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *out) {
    struct ibv_port_attr *port = (void *)out;
    char line[LINE];
    port->state = atoi(of_port(context, "state", line));
    port->lid = strtol(of_port(context, "lid", line), NULL, 0);
    port->active_mtu = IBV_MTU_4096;
    port->link_layer = strcmp(of_port(context, "link_layer", line), "Ethernet") ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t number, int index, union ibv_gid *gid) {
    char name[32], line[LINE];
    sprintf(name, "gids/%d", index);
    inet_pton(AF_INET6, of_port(context, name, line), gid);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *mine, struct ibv_comp_channel *channel, int vector) {
    struct completions *queue = NEW(struct completions);
    queue->done = calloc(size, sizeof *queue->done);
    queue->cq.cqe = size;
    return &queue->cq;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    static unsigned numbers;
    struct pair *pair = NEW(struct pair);
    pair->qp = (struct ibv_qp){.context = domain->context, .send_cq = wanted->send_cq, .qp_num = ++numbers};
    char line[LINE];
    pair->gigabits = atof(of_port(domain->context, "really", line)) ?: atof(of_port(domain->context, "rate", line)) ?: 400;
    return &pair->qp;
}

/* InfiniBand finds a port by its LID, and RoCE, which has none, by its GID. */
static char *network_of(unsigned lid, const union ibv_gid *gid, char *network) {
    FILE *cables = fopen(getenv("STANDIN_CABLES"), "r");
    char text[64];
    union ibv_gid listed_gid;
    unsigned listed_lid, found = 0;
    while (!found && fscanf(cables, "%u %63s %63s", &listed_lid, text, network) == 3) {
        inet_pton(AF_INET6, text, &listed_gid);
        found = lid ? lid == listed_lid : !memcmp(gid, &listed_gid, sizeof listed_gid);
    }
    fclose(cables);
    return found ? network : NULL;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask) {
    if (wanted->qp_state != qp->state + 1) return EINVAL;
    if (wanted->qp_state == IBV_QPS_RTR) {
        struct ibv_ah_attr *path = &wanted->ah_attr;
        struct ibv_port_attr port;
        union ibv_gid gid = {0};
        char lines[2][LINE];
        ibv_query_port(qp->context, 1, (void *)&port);
        ibv_query_gid(qp->context, 1, path->grh.sgid_index, &gid);
        char *own = network_of(port.lid, &gid, lines[0]), *peer = network_of(path->dlid, &path->grh.dgid, lines[1]);
        int reaches = ((struct pair *)qp)->reaches = own && peer && !strcmp(own, peer);
        if (!reaches && port.link_layer == IBV_LINK_LAYER_ETHERNET) return ETIMEDOUT; /* nobody answers ARP */
    }
    qp->state = wanted->qp_state;
    return 0;
}
