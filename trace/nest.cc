#include <backflow/nest.h>

#include "runtime/fail.h"
#include "trace/tracer.h"

namespace backflow {
namespace detail {
namespace {

constexpr std::string_view kEscaped = "\\:}";

bool is_leaf(char c) { return c == 'r' || c == 'n' || c == 'v'; }

// Checks a descriptor, and notes where its parts are. It keeps a stack of its own, since descriptors may come from
// anywhere.
class Parsed {
 public:
  explicit Parsed(std::string_view descriptor, bool may_go_on = false) : text_(descriptor) {
    std::string closers;
    do {
      if (place_ == text_.size())
        refuse(closers.empty() ? "it is empty" : fmt::format("'{}' is missing", closers.back()));
      if (!closers.empty() && text_[place_] == closers.back()) {
        closers.pop_back();
      } else {
        if (closers.ends_with('}')) skip_key();
        begin_item(closers);
      }
      ++place_;
    } while (!closers.empty());
    if (place_ < text_.size() && !may_go_on) refuse("it goes on after its end");
  }

  size_t length() const { return place_; }

  std::vector<size_t> leaves;

 private:
  [[noreturn]] void refuse(std::string_view why) const {
    fail("the descriptor {} is malformed at character {}: {}", quote(text_), place_, why);
  }

  void skip_key() {
    if (text_[place_ - 1] != '{') {
      if (text_[place_] != ',') refuse("a comma must part the entries of a map");
      ++place_;
    }
    while (place_ < text_.size() && text_[place_] != ':') place_ += text_[place_] == '\\' ? 2 : 1;
    if (++place_ >= text_.size()) refuse("a key needs a colon and a value");
  }

  void begin_item(std::string& closers) {
    const size_t bracket = std::string_view("([{").find(text_[place_]);
    if (bracket != std::string_view::npos) return closers.push_back(")]}"[bracket]);
    if (!is_leaf(text_[place_])) refuse("a nest begins with one of ( [ { r n v");
    leaves.push_back(place_);
  }

  std::string_view text_;
  size_t place_ = 0;
};

void check_count(const Flat& flat, size_t wanted) {
  if (flat.leaves.size() == wanted) return;
  fail("too {} tensors: the descriptor {} has {} leaves, but there are {}",
       flat.leaves.size() < wanted ? "few" : "many", quote(flat.descriptor), wanted, flat.leaves.size());
}

void write_marks(Flat& flat, const std::vector<size_t>& places) {
  const bool is_volatile = std::ranges::any_of(flat.leaves, [](const Array& x) { return Inside::mark(x) == 'v'; });
  for (size_t i = 0; i < places.size(); ++i) {
    const Array& x = flat.leaves[i];
    flat.descriptor[places[i]] = is_volatile ? 'v' : is_typed(x) && !is_float(x.dtype()) ? 'n' : Inside::mark(x);
  }
}

}  // namespace

void NestWriter::leaf(const Array& x) {
  places_.push_back(flat_.descriptor.size());
  flat_.descriptor += 'r';
  flat_.leaves.push_back(x);
}

void NestWriter::key(std::string_view name) {
  std::string& text = flat_.descriptor;
  if (text.back() != '{') text += ',';
  for (const char c : name) {
    if (kEscaped.find(c) != std::string_view::npos) text += '\\';
    text += c;
  }
  text += ':';
}

void NestWriter::nest(const Nest& whole) {
  const Flat& part = Inside::flat(whole);
  for (const size_t place : Parsed(part.descriptor).leaves) places_.push_back(flat_.descriptor.size() + place);
  flat_.descriptor += part.descriptor;
  flat_.leaves.insert(flat_.leaves.end(), part.leaves.begin(), part.leaves.end());
}

Flat NestWriter::finish() {
  write_marks(flat_, places_);
  return std::move(flat_);
}

NestReader::NestReader(const Flat& flat) : flat_(flat) { check_count(flat, Parsed(flat.descriptor).leaves.size()); }

Array NestReader::leaf() {
  expect('r');
  return flat_.leaves[next_leaf_++];
}

void NestReader::expect(char bracket) {
  const char found = flat_.descriptor[place_];
  if (bracket != (is_leaf(found) ? 'r' : found)) {
    fail("the descriptor {} does not fit the C++ type: at character {} that has {}", quote(flat_.descriptor), place_,
         bracket == 'r' ? "a leaf" : fmt::format("'{}'", bracket));
  }
  ++place_;
}

bool NestReader::closes(char bracket) {
  if (flat_.descriptor[place_] != bracket) return false;
  ++place_;
  return true;
}

std::string NestReader::key() {
  const std::string& text = flat_.descriptor;
  if (text[place_ - 1] != '{') ++place_;
  std::string name;
  for (; text[place_] != ':'; ++place_) name += text[place_] == '\\' ? text[++place_] : text[place_];
  ++place_;
  return name;
}

Nest NestReader::nest() {
  const Parsed parsed(std::string_view(flat_.descriptor).substr(place_), true);
  const auto first = flat_.leaves.begin() + next_leaf_;
  Flat part{{first, first + std::ssize(parsed.leaves)}, flat_.descriptor.substr(place_, parsed.length())};
  place_ += parsed.length();
  next_leaf_ += parsed.leaves.size();
  return Inside::make(std::move(part));
}

Flat marked(Flat flat) {
  const std::string marks = marks_of(flat.descriptor);
  check_count(flat, marks.size());
  for (size_t i = 0; i < marks.size(); ++i) flat.leaves[i] = Inside::with_mark(std::move(flat.leaves[i]), marks[i]);
  return flat;
}

std::string structure_of(std::string_view descriptor) {
  std::string structure(descriptor);
  for (const size_t place : Parsed(descriptor).leaves) structure[place] = 'r';
  return structure;
}

std::string marks_of(std::string_view descriptor) {
  std::string marks;
  for (const size_t place : Parsed(descriptor).leaves) marks += descriptor[place];
  return marks;
}

std::vector<Flat> items_of(const Flat& nest, std::vector<std::string>* keys) {
  const char opener = nest.descriptor.front();
  if (is_leaf(opener)) return {};
  std::vector<Flat> items;
  NestReader in(nest);
  for (in.expect(opener); !in.closes(nest.descriptor.back());) {
    std::string key = opener == '{' ? in.key() : "";
    if (keys != nullptr && opener == '{') keys->push_back(std::move(key));
    items.push_back(Inside::flat(in.nest()));
  }
  return items;
}

Flat tuple_of(std::initializer_list<Flat> items) {
  Flat tuple{.descriptor = "("};
  for (const Flat& item : items) {
    tuple.leaves.insert(tuple.leaves.end(), item.leaves.begin(), item.leaves.end());
    tuple.descriptor += item.descriptor;
  }
  tuple.descriptor += ')';
  return tuple;
}

Flat with_leaves(const Flat& nest, Arrays leaves) {
  Flat flat{std::move(leaves), nest.descriptor};
  write_marks(flat, Parsed(flat.descriptor).leaves);
  return flat;
}

}  // namespace detail

using detail::Inside;

Nest::Nest(const Array& leaf) : flat_(flatten(leaf)) {}

Nest Nest::list(const std::vector<Nest>& items) { return Inside::make(flatten(items)); }

Nest Nest::tuple(const std::vector<Nest>& items) {
  Nest nest = list(items);
  nest.flat_.descriptor.front() = '(';
  nest.flat_.descriptor.back() = ')';
  return nest;
}

Nest Nest::map(const std::map<std::string, Nest>& items) { return Inside::make(flatten(items)); }

const Array& Nest::leaf() const {
  if (flat_.descriptor.size() != 1) fail("the nest {} is no leaf", flat_.descriptor);
  return flat_.leaves[0];
}

Nest Nest::operator[](size_t index) const {
  std::vector<Flat> items = detail::items_of(flat_);
  if (index >= items.size()) fail("the nest {} has no item {}", flat_.descriptor, index);
  return Inside::make(std::move(items[index]));
}

Nest Nest::at(std::string_view key) const {
  std::vector<std::string> keys;
  std::vector<Flat> items = detail::items_of(flat_, &keys);
  const auto found = std::ranges::find(keys, key);
  if (found == keys.end()) fail("the nest {} has no item {}", flat_.descriptor, quote(key));
  return Inside::make(std::move(items[found - keys.begin()]));
}

size_t Nest::size() const { return detail::items_of(flat_).size(); }

}  // namespace backflow
