#pragma once

namespace qwick::cpu {

// Instructions that Highway's targets leave out, and that only the innermost product kernels use.
struct Extensions {
  bool has_byte_dot = true;  // VNNI, or Arm's DotProd; always there with AVX-512
  bool has_amx = false;
};

}  // namespace qwick::cpu
