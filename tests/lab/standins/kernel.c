/* Preloaded, it gives some answers of the kernel's that a namespace can't change.
 *
 * The memlock limit is STANDIN_MEMLOCK, where -1 is none: raising the real one takes a capability that containers lack.
 * The list of mounts is the file named by STANDIN_MOUNTS: a host's /dev is a devtmpfs, and a kernel has only one.
 * Whether NUMA balancing is on is in the file named by STANDIN_BALANCING.
 * A file with no permissions at all is refused as a device cgroup refuses it, with EPERM.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

int getrlimit64(__rlimit_resource_t which, struct rlimit64 *limit) {
    const char *bytes = getenv("STANDIN_MEMLOCK");
    if (which != RLIMIT_MEMLOCK || !bytes) return prlimit64(0, which, NULL, limit);
    limit->rlim_cur = limit->rlim_max = atoll(bytes);
    return 0;
}

int getrlimit(__rlimit_resource_t which, struct rlimit *limit) { return getrlimit64(which, (struct rlimit64 *)limit); }

int open64(const char *path, int flags, ...) {
    const char *mounts = getenv("STANDIN_MOUNTS"), *balancing = getenv("STANDIN_BALANCING");
    struct stat status;
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if (mounts && !strcmp(path, "/proc/self/mounts")) path = mounts;
    if (balancing && !strcmp(path, "/proc/sys/kernel/numa_balancing")) path = balancing;
    int file = openat64(AT_FDCWD, path, flags, mode);
    if (file < 0 && errno == EACCES) errno = !stat(path, &status) && !(status.st_mode & 0777) ? EPERM : EACCES;
    return file;
}
