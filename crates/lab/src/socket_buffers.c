// Preloaded into a node, this lowers SO_RCVBUF and SO_SNDBUF to CAP, as net.core.rmem_max and
// wmem_max do. The kernel then doubles the size and reports it as usual. SO_RCVBUFFORCE passes
// unchanged, since the kernel refuses it to a node without privilege.

#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int setsockopt(int fd, int level, int name, const void *value, socklen_t length) {
    static const unsigned cap = CAP;
    int is_size = level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF);
    if (is_size && length >= sizeof cap && *(const unsigned *)value > cap) {
        value = &cap;
        length = sizeof cap;
    }
    return syscall(SYS_setsockopt, fd, level, name, value, length);
}
