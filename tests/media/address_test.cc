// Addresses are only classified here. Nothing is resolved, and nothing is connected to.

#include "media/address.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>

namespace qwick {
namespace {

bool is_public(const char* text) {
  sockaddr_in four{.sin_family = AF_INET};
  if (inet_pton(AF_INET, text, &four.sin_addr) == 1)
    return is_public_address(reinterpret_cast<sockaddr&>(four));
  sockaddr_in6 six{.sin6_family = AF_INET6};
  EXPECT_EQ(inet_pton(AF_INET6, text, &six.sin6_addr), 1) << text;
  return is_public_address(reinterpret_cast<sockaddr&>(six));
}

TEST(Address, ReservedBlocksAreNotPublicInAnySpelling) {
  for (const std::string four :
       {"0.0.0.0", "10.0.0.0", "10.255.255.255", "100.64.0.0", "100.127.255.255", "127.0.0.1", "127.255.0.9",
        "168.63.129.16", "169.254.169.254", "172.16.0.0", "172.31.255.255", "192.0.0.192", "192.168.1.1",
        "198.18.0.0", "198.19.255.255", "203.0.113.5", "224.0.0.1", "255.255.255.255"}) {
    for (const char* prefix : {"", "::ffff:", "64:ff9b::", "::"}) {
      EXPECT_FALSE(is_public((prefix + four).c_str())) << prefix << four;
    }
  }
  for (const char* six : {"::", "::1", "fe80::1", "fc00::1", "fd00:ec2::254", "fec0::1", "ff02::1", "2001::1",
                          "2001:db8::1", "2002:7f00:1::", "2002:c0a8:101::1", "64:ff9b:1::1"}) {
    EXPECT_FALSE(is_public(six)) << six;
  }
  EXPECT_FALSE(is_public_address({.sa_family = AF_UNIX}));
}

TEST(Address, TheirNeighboursArePublic) {
  for (const char* text :
       {"1.0.0.0", "9.255.255.255", "11.0.0.0", "100.63.255.255", "100.128.0.0", "128.0.0.0", "169.255.0.0",
        "172.15.255.255", "172.32.0.0", "192.169.0.0", "198.20.0.0", "223.255.255.255", "::ffff:11.0.0.1",
        "64:ff9b::11.0.0.1", "2002:b00:1::", "2001:200::1", "2600::1"}) {
    EXPECT_TRUE(is_public(text)) << text;
  }
}

}  // namespace
}  // namespace qwick
