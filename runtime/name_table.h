#pragma once

#include <cstdint>
#include <memory_resource>
#include <string_view>
#include <vector>

namespace backflow {

/// A set of names, numbered from 0. The views that it gives hold for as long as it lives.
class NameTable {
 public:
  /// The number of a name, which is added if it is new.
  int intern(std::string_view name);
  /// The number of a name, or -1.
  int find(std::string_view name) const;
  /// Adds a name that is not there yet: `wanted`, or else `wanted_1`, `wanted_2` and so on.
  std::string_view fresh(std::string_view wanted);

  int size() const { return static_cast<int>(entries_.size()); }
  std::string_view operator[](int number) const { return entries_[number].name; }

 private:
  struct Entry {
    std::string_view name;
    int last_suffix = 0;
  };
  // Open addressing: nets of a million operators spend most of their time here.
  struct Slot {
    uint32_t hash = 0;
    int number = -1;
  };

  size_t probe(std::string_view name, uint32_t hash) const;
  void grow();

  std::pmr::monotonic_buffer_resource text_;
  std::vector<Entry> entries_;
  std::vector<Slot> slots_{64};
};

}  // namespace backflow
