#pragma once

#include <openssl/evp.h>

#include <array>
#include <memory>
#include <span>

#include "base/error.h"

namespace qwick {

using Digest = std::array<uint8_t, 32>;

// SHA-256.
class Hasher {
 public:
  Hasher() {
    if (!state_ || EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr) != 1) {
      throw Error("OpenSSL cannot start a SHA-256");
    }
  }

  template <typename Range>
  void add(const Range& values) {
    EVP_DigestUpdate(state_.get(), std::data(values), std::span(values).size_bytes());
  }

  Digest finish() {
    Digest digest;
    EVP_DigestFinal_ex(state_.get(), digest.data(), nullptr);
    return digest;
  }

 private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace qwick
