#include "media/address.h"

#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdint>

namespace qwick {
namespace {

struct Block {
  std::array<uint8_t, 16> start;
  int num_bits;

  bool holds(const uint8_t* address) const {
    for (int bit = 0; bit < num_bits; ++bit) {
      if (((address[bit / 8] ^ start[bit / 8]) & (0x80 >> (bit % 8))) != 0) return false;
    }
    return true;
  }
};

constexpr Block kReserved4[] = {
    {{0}, 8},                  // this host
    {{10}, 8},                 // private
    {{100, 64}, 10},           // carriers and overlay networks
    {{127}, 8},                // loopback
    {{168, 63, 129, 16}, 32},  // the host of an Azure machine
    {{169, 254}, 16},          // link-local
    {{172, 16}, 12},           // private
    {{192, 0, 0}, 24},         // protocol assignments
    {{192, 0, 2}, 24},         // documentation
    {{192, 88, 99}, 24},       // 6to4 relays
    {{192, 168}, 16},          // private
    {{198, 18}, 15},           // benchmarks
    {{198, 51, 100}, 24},      // documentation
    {{203, 0, 113}, 24},       // documentation
    {{224}, 3},                // multicast, reserved and broadcast
};

constexpr Block kGlobal6 = {{0x20}, 3};
constexpr Block kReserved6[] = {
    {{0x20, 0x01}, 23},              // protocol assignments, with Teredo's tunnels
    {{0x20, 0x01, 0x0d, 0xb8}, 32},  // documentation
    {{0x3f, 0xff}, 20},              // documentation
};

// In these an IPv4 address follows the prefix, and it is that which is reached.
constexpr Block kCarriers6[] = {
    {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}, 96},  // mapped
    {{0x00, 0x64, 0xff, 0x9b}, 96},                    // NAT64
    {{0x20, 0x02}, 16},                                // 6to4
};

bool is_public4(const uint8_t* address) {
  return std::ranges::none_of(kReserved4, [&](const Block& block) { return block.holds(address); });
}

bool is_public6(const uint8_t* address) {
  for (const Block& block : kCarriers6) {
    if (block.holds(address)) return is_public4(address + block.num_bits / 8);
  }
  return kGlobal6.holds(address) &&
         std::ranges::none_of(kReserved6, [&](const Block& block) { return block.holds(address); });
}

}  // namespace

bool is_public_address(const sockaddr& address) {
  if (address.sa_family == AF_INET) {
    return is_public4(
        reinterpret_cast<const uint8_t*>(&reinterpret_cast<const sockaddr_in&>(address).sin_addr));
  }
  return address.sa_family == AF_INET6 &&
         is_public6(reinterpret_cast<const sockaddr_in6&>(address).sin6_addr.s6_addr);
}

}  // namespace qwick
