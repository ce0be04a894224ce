#pragma once

#include <sys/socket.h>

namespace qwick {

// Whether it is an address of the public internet, and so not of this machine or of a network around it.
bool is_public_address(const sockaddr& address);

}  // namespace qwick
