#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace qwick {

// A value in a request's JSON, or the lack of one: null counts as absent. Asking for the wrong type, or for a
// number out of range, throws an ApiError that names the field. A field must not outlive its parent.
class Field {
 public:
  // The whole of a body, which must be an object within the limits. Takes linear time.
  static Field parse(std::string_view body);

  explicit operator bool() const { return value_ != nullptr; }
  bool is_string() const;
  bool is_number() const;
  bool is_array() const;
  bool is_object() const;

  // A member of this object. Every member of an absent field is absent.
  Field operator[](std::string_view key) const;
  // For a field that clients send in several shapes: absent unless this is an object.
  Field member_if_object(std::string_view key) const {
    return is_object() ? (*this)[key] : Field(nullptr, this, key);
  }
  // An absent field has no elements and no members.
  size_t size() const;
  Field at(size_t index) const;
  void for_each_member(const std::function<void(std::string_view key, const Field& value)>& visit) const;

  // These need the field to be present.
  const std::string& string() const;
  int64_t integer(int64_t min, int64_t max) const;
  float number(double min, double max) const;
  // Any integer of 64 bits, signed or not.
  uint64_t bits() const;

  std::string string_or(std::string_view fallback) const { return std::string(*this ? string() : fallback); }
  int integer_or(int fallback, int min, int max) const { return *this ? integer(min, max) : fallback; }
  float number_or(float fallback, double min, double max) const {
    return *this ? number(min, max) : fallback;
  }
  bool boolean_or(bool fallback) const;
  std::string json_text() const;

  // Such as "messages[2].content".
  std::string name() const;
  // `problem` follows the field's name in the message.
  [[noreturn]] void reject(const std::string& problem) const;
  // For a field that is absent or of the wrong type; `wanted` is such as "a string".
  [[noreturn]] void reject_type(std::string_view wanted) const;

 private:
  Field(const Json* value, const Field* parent, std::string_view key, std::optional<size_t> index = {});

  std::shared_ptr<const Json> document_;  // held by the root
  const Json* value_;
  const Field* parent_;
  std::string_view key_;
  std::optional<size_t> index_;
};

}  // namespace qwick
