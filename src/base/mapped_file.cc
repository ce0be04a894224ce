#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/numbers.h"

namespace qwick {

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code failure;
  const size_t size = std::filesystem::file_size(path, failure);
  if (failure) throw Error("cannot read {}: {}", path.string(), failure.message());
  if (size == 0) return;
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) throw Error("cannot read {}: {}", path.string(), std::strerror(errno));
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (data == MAP_FAILED) throw Error("cannot map {}: {}", path.string(), std::strerror(cause));
  bytes_ = {static_cast<const std::byte*>(data), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

void MappedFile::release(std::span<const std::byte> part) const {
  // A fault maps neighbouring pages too, up to a huge page of them, so those go as well.
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t offset = part.data() - bytes_.data();
  const size_t begin = offset / kHugePage * kHugePage;
  const size_t end = std::min(round_up(offset + part.size(), kHugePage), bytes_.size());
  madvise(const_cast<std::byte*>(bytes_.data()) + begin, end - begin, MADV_DONTNEED);
}

}  // namespace qwick
