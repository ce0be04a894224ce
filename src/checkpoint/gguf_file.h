#pragma once

// The GGUF file format: typed values by key, a table of tensors, then the tensors' bytes.

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/mapped_file.h"
#include "checkpoint/tensor_source.h"

namespace qwick {

// A model's path names a GGUF file, whatever it is called, or else a folder.
bool is_gguf(const std::filesystem::path& model);

struct GgufTensor {
  WeightFormat format = WeightFormat::kF32;
  Shape shape;        // outermost first, which is the reverse of the file's order
  size_t offset = 0;  // from the start of the file
  size_t bytes = 0;
};

// The beginning of a file does not yet hold its whole header.
class GgufHeaderGoesOn : public Error {
 public:
  using Error::Error;
};

// A header whose every count, length and offset has been checked. All getters throw Error, naming the file
// and the key, for a value of another type, and the views that they return live as long as this object.
class GgufFile {
 public:
  explicit GgufFile(const std::filesystem::path& path);
  // From the first bytes of a file of `file_bytes`. It then has no mapping.
  GgufFile(std::string name, std::string beginning, size_t file_bytes);

  const std::string& name() const { return name_; }
  const std::shared_ptr<MappedFile>& mapping() const { return mapping_; }
  const std::map<std::string_view, GgufTensor>& tensors() const { return tensors_; }

  bool has(std::string_view key) const { return values_.contains(key); }
  std::optional<double> number(std::string_view key) const;  // true and false are 1 and 0
  std::string_view text(std::string_view key) const;         // these are empty where the key is absent
  std::vector<double> numbers(std::string_view key) const;
  std::vector<std::string_view> texts(std::string_view key) const;

  [[noreturn]] void refuse(std::string_view key, std::string_view need) const;

 private:
  struct Value {
    uint32_t type = 0;  // of each item, in an array
    bool is_array = false;
    size_t count = 1;
    std::string_view bytes;
  };
  class Cursor;

  void parse(std::string_view bytes, size_t file_bytes);
  void read_value(Cursor& cursor);
  void read_tensor(Cursor& cursor);
  void place_tensors(const Cursor& cursor, size_t file_bytes);
  const Value* find(std::string_view key, bool is_text, bool is_array) const;

  std::string name_;
  std::shared_ptr<MappedFile> mapping_;
  std::shared_ptr<const std::string> beginning_;
  std::map<std::string_view, Value> values_;
  std::map<std::string_view, GgufTensor> tensors_;
};

// Throws Error unless the file has a tokenizer of the one kind that we have.
void expect_byte_level_tokenizer(const GgufFile& file);

// Text from a file, made short and harmless for a message.
std::string printable(std::string_view text);

}  // namespace qwick
