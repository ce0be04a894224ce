// Open MPI's mpirun takes commands, with no key, on ports that other machines can reach, and has no setting
// against that. So the one that qwick starts has this preloaded, which moves all its ports to loopback.

#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

extern "C" int bind(int socket, const sockaddr* address, socklen_t length) noexcept {
  sockaddr_in v4{};
  sockaddr_in6 v6{};
  const void* chosen = address;
  if (length == sizeof(v4) && address->sa_family == AF_INET) {
    chosen = std::memcpy(&v4, address, length);
    v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  } else if (length == sizeof(v6) && address->sa_family == AF_INET6) {
    chosen = std::memcpy(&v6, address, length);
    v6.sin6_addr = in6addr_loopback;
  }
  return static_cast<int>(syscall(SYS_bind, socket, chosen, length));
}
