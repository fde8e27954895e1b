#include "runtime/name_table.h"

#include <functional>
#include <string>

namespace backflow {
namespace {

uint32_t hash_of(std::string_view name) { return static_cast<uint32_t>(std::hash<std::string_view>()(name)); }

}  // namespace

size_t NameTable::probe(std::string_view name, uint32_t hash) const {
  const size_t mask = slots_.size() - 1;
  size_t at = hash & mask;
  while (slots_[at].number >= 0 && (slots_[at].hash != hash || (*this)[slots_[at].number] != name))
    at = (at + 1) & mask;
  return at;
}

void NameTable::grow() {
  std::vector<Slot> larger(4 * slots_.size());
  const size_t mask = larger.size() - 1;
  for (const Slot slot : slots_) {
    if (slot.number < 0) continue;
    size_t at = slot.hash & mask;
    while (larger[at].number >= 0) at = (at + 1) & mask;
    larger[at] = slot;
  }
  slots_.swap(larger);
}

int NameTable::intern(std::string_view name) {
  if (2 * entries_.size() >= slots_.size()) grow();
  const uint32_t hash = hash_of(name);
  Slot& slot = slots_[probe(name, hash)];
  if (slot.number < 0) {
    char* copy = static_cast<char*>(text_.allocate(name.size() + 1, 1));
    entries_.push_back({{copy, name.copy(copy, name.size())}});
    slot = {hash, size() - 1};
  }
  return slot.number;
}

int NameTable::find(std::string_view name) const { return slots_[probe(name, hash_of(name))].number; }

std::string_view NameTable::fresh(std::string_view wanted) {
  const int first_new = size();
  const int stem = intern(wanted);
  int number = stem;
  while (number < first_new) number = intern(std::string(wanted) + '_' + std::to_string(++entries_[stem].last_suffix));
  return (*this)[number];
}

}  // namespace backflow
