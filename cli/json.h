// The reports of --json. They are flat and small, and nlohmann-json would cost seconds of build time in each command.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace backflow::cli {

/// An object whose members keep their order. A number that is not finite becomes null.
class JsonObject {
 public:
  JsonObject& add(std::string_view key, double number);
  JsonObject& add(std::string_view key, int64_t number);
  JsonObject& add(std::string_view key, std::span<const double> numbers);
  JsonObject& add(std::string_view key, std::string_view text);
  JsonObject& add(std::string_view key, const JsonObject& object);

  std::string text() const { return '{' + members_ + '}'; }
  void print() const;

 private:
  JsonObject& add_member(std::string_view key, const std::string& json);

  std::string members_;
};

}  // namespace backflow::cli
