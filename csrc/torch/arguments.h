// Each operator lists its arguments once, in the table `for_each_argument` of its call type. Its
// schema, the readers of Python and boxed calls, and Python's named tuples all follow from that.
//
// Exported programs store schemas, so a row is only ever added at the end, and is optional.
#pragma once

#include <ATen/core/Tensor.h>

#include <format>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

namespace fused_norm {

enum class Need : uint8_t {
  kOptional,  // defaults to the field's initial value
  kGiven,     // has no default, but may be None
  kPresent,   // a tensor, or a list of them, that is never None
};

struct Parameter {
  const char* name;  // in the schema
  Need need = Need::kOptional;
  int feature = -1;          // the kernel's slot for a tensor, or its bit for a bool
  const char* label = name;  // in error messages
};

namespace schema {

template <class T>
std::string type_of(const T&) {
  if constexpr (std::is_same_v<T, bool>) return "bool";
  if constexpr (std::is_same_v<T, int64_t>) return "int";
  if constexpr (std::is_same_v<T, double>) return "float";
  if constexpr (std::is_same_v<T, std::string>) return "str";
  if constexpr (std::is_same_v<T, at::ScalarType>) return "ScalarType";
  return "SymInt[]";
}

template <class T>
std::string type_of(const std::optional<T>&) {
  return type_of(T{}) + "?";
}

template <class T>
std::string text_of(const T& value) {
  if constexpr (std::is_same_v<T, bool>) return value ? "True" : "False";
  if constexpr (std::is_same_v<T, int64_t>) return std::to_string(value);
  if constexpr (std::is_same_v<T, double>) return std::format("{:#}", value);
  return "None";
}

}  // namespace schema

// The arguments of a call type in schema syntax, from the `first` on.
template <class Call>
std::string schema_arguments(int first = 0) {
  std::string text;
  const Call defaults;
  Call::for_each_argument(defaults, [&]<class T>(const Parameter& parameter, const T& field) {
    if (first-- > 0) return;
    std::string type = parameter.need == Need::kPresent ? "Tensor" : "Tensor?";
    if constexpr (std::is_same_v<T, std::vector<at::Tensor>>) {
      type += "[]";
    } else if constexpr (!std::is_same_v<T, at::Tensor>) {
      type = schema::type_of(field);
    }
    text += std::format("{}{} {}", text.empty() ? "" : ", ", type, parameter.name);
    if (parameter.need == Need::kOptional) text += "=" + schema::text_of(field);
  });
  return text;
}

// Calls visit(parameter, field) for the arguments of type T.
template <class T, class Call, class Visit>
void for_each_of(Call& call, Visit visit) {
  Call::for_each_argument(call, [&]<class Field>(const Parameter& parameter, Field& field) {
    if constexpr (std::is_same_v<std::remove_const_t<Field>, T>) visit(parameter, field);
  });
}

}  // namespace fused_norm
