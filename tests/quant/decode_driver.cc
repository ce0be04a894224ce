// Decodes the blocks on its input, of the format that its argument names, to FP32 on its output.

#include <cstdio>
#include <iostream>
#include <iterator>
#include <string>

#include "quant/stored_matrix.h"

int main(int argc, char** argv) {
  using namespace qwick;
  const std::string bytes(std::istreambuf_iterator<char>(std::cin), {});
  for (int index = 0; index < kNumWeightFormats && argc == 2; ++index) {
    const auto format = static_cast<WeightFormat>(index);
    const FormatInfo info = format_info(format);
    if (std::string(argv[1]) != info.name) continue;
    const StoredRows rows{format, static_cast<int>(bytes.size()) / info.block_bytes, info.block_values,
                          reinterpret_cast<const std::byte*>(bytes.data())};
    const std::vector<float> values = rows.decode();
    std::printf("%d\n", info.gguf_type);
    std::fwrite(values.data(), sizeof(float), values.size(), stdout);
    return 0;
  }
  return 1;
}
