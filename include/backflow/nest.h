// Nests: tuples, lists, maps and structs of arrays, as the arguments and results of traced functions.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <forward_list>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include <backflow/array.h>

namespace backflow {

class Blob;

using NamedArrays = std::map<std::string, Array>;

/// In a descriptor, `( )` is a tuple or a struct, `[ ]` a list and `{a:r,b:n}` a map. `r` is a leaf that needs a
/// gradient and `n` one that does not. If any leaf is inference-only, all are `v`.
struct Flat {
  Arrays leaves;
  std::string descriptor;
};

/// A nest whose structure is a value, not a C++ type. The items of its lists may differ.
class Nest {
 public:
  Nest(const Array& leaf = {});
  static Nest tuple(const std::vector<Nest>& items);
  static Nest list(const std::vector<Nest>& items);
  static Nest map(const std::map<std::string, Nest>& items);

  /// Each of these throws if the nest has no such part.
  const Array& leaf() const;
  Nest operator[](size_t index) const;
  Nest at(std::string_view key) const;
  /// How many items it has; a leaf has none.
  size_t size() const;

 private:
  friend struct detail::Inside;

  Flat flat_;
};

namespace detail {

/// Takes a nest apart. It refers to the arrays and tensors in it, and for a small one it allocates nothing.
class NestWriter {
 public:
  /// An array, or else a tensor, or else a number.
  struct Leaf {
    const Array* array;
    const Tensor* tensor;
    DType number_type;
    uint64_t number_bits;
    size_t place;  ///< In the descriptor.
  };

  NestWriter() = default;
  explicit NestWriter(const Flat& whole) { flat(whole); }
  NestWriter(const NestWriter&) = delete;
  NestWriter& operator=(const NestWriter&) = delete;

  void leaf(const Array& x) { add().array = &x; }
  void leaf(Array&& x) { leaf(converted_.emplace_front(std::move(x))); }
  void leaf(const Tensor& x) { add().tensor = &x; }
  template <class T>
    requires std::is_arithmetic_v<T>
  void leaf(T number) {
    using Stored = std::conditional_t<std::integral<T> && !std::same_as<T, bool>, int64_t, T>;
    const auto stored = static_cast<Stored>(number);
    Leaf& added = add();
    added.number_type = dtype_of<Stored>();
    std::memcpy(&added.number_bits, &stored, sizeof(stored));
  }
  void bracket(char which) { descriptor_ += which; }
  void key(std::string_view name);
  void nest(const Nest& whole);

  std::span<const Leaf> leaves() const { return {many_.empty() ? few_.data() : many_.data(), count_}; }
  /// Gives the descriptor the marks of the leaves.
  const std::string& marked_descriptor();
  Flat finish();

 private:
  Leaf& add() {
    Leaf& added = count_ < few_.size() ? few_[count_] : one_of_many();
    added = {nullptr, nullptr, DType::kFloat32, 0, descriptor_.size()};
    ++count_;
    descriptor_ += 'r';
    return added;
  }
  Leaf& one_of_many();
  void flat(const Flat& part);

  std::string descriptor_;
  size_t count_ = 0;
  std::array<Leaf, 12> few_;
  std::vector<Leaf> many_;
  std::forward_list<Array> converted_;
};

class NestReader {
 public:
  /// Throws unless the descriptor is well formed, and has as many leaves as there are.
  explicit NestReader(const Flat& flat);
  /// A nest like `model`, whose leaves take the tensors out of `values`.
  NestReader(const Flat& model, Blob* values) : flat_(model), values_(values) {}

  Array leaf();
  void expect(char bracket) {
    if (flat_.descriptor[place_] != bracket) refuse(bracket);
    ++place_;
  }
  /// Passes the bracket if it is next.
  bool closes(char bracket);
  std::string key();
  Nest nest();

 private:
  [[noreturn]] void refuse(char wanted) const;
  Array next_leaf();

  const Flat& flat_;
  Blob* values_ = nullptr;
  size_t place_ = 0;
  size_t next_leaf_ = 0;
};

/// The leaves with the marks that the descriptor has for them.
Flat marked(Flat flat);

// Nested is T with an Array in place of each number, Tensor and Parameter.
template <class T>
struct Nesting {
  static_assert(std::is_convertible_v<T, Array>,
                "unsupported leaf type: a nest holds arrays, tensors and numbers, in tuples, pairs, vectors, "
                "std::arrays, maps with string keys, and structs with `auto fields() { return std::tie(...); }`");
  using Nested = Array;
  static void write(NestWriter& out, const T& x) { out.leaf(x); }
  static Array read(NestReader& in) { return in.leaf(); }
};

template <>
struct Nesting<Nest> {
  using Nested = Nest;
  static void write(NestWriter& out, const Nest& nest) { out.nest(nest); }
  static Nest read(NestReader& in) { return in.nest(); }
};

template <class T>
using NestingOf = Nesting<std::remove_cvref_t<T>>;
template <class T>
using Nested = typename NestingOf<T>::Nested;

template <class... Items>
void write_tuple(NestWriter& out, const Items&... items) {
  out.bracket('(');
  (NestingOf<Items>::write(out, items), ...);
  out.bracket(')');
}

template <template <class...> class Tuple, class... Items>
struct TupleNesting {
  using Nested = Tuple<detail::Nested<Items>...>;
  static void write(NestWriter& out, const Tuple<Items...>& tuple) {
    std::apply([&](const auto&... items) { write_tuple(out, items...); }, tuple);
  }
  static Nested read(NestReader& in) {
    in.expect('(');
    Nested tuple{NestingOf<Items>::read(in)...};
    in.expect(')');
    return tuple;
  }
};
template <class... Items>
struct Nesting<std::tuple<Items...>> : TupleNesting<std::tuple, Items...> {};
template <class First, class Second>
struct Nesting<std::pair<First, Second>> : TupleNesting<std::pair, First, Second> {};

template <class List>
void write_list(NestWriter& out, const List& list) {
  out.bracket('[');
  for (const auto& item : list) Nesting<typename List::value_type>::write(out, item);
  out.bracket(']');
}

template <class Item>
struct Nesting<std::vector<Item>> {
  using Nested = std::vector<detail::Nested<Item>>;
  static void write(NestWriter& out, const std::vector<Item>& list) { write_list(out, list); }
  static Nested read(NestReader& in) {
    Nested list;
    for (in.expect('['); !in.closes(']');) list.push_back(Nesting<Item>::read(in));
    return list;
  }
};

template <class Item, size_t N>
struct Nesting<std::array<Item, N>> {
  using Nested = std::array<detail::Nested<Item>, N>;
  static void write(NestWriter& out, const std::array<Item, N>& list) { write_list(out, list); }
  static Nested read(NestReader& in) {
    in.expect('[');
    Nested list = [&]<size_t... I>(std::index_sequence<I...>) {
      return Nested{(void(I), Nesting<Item>::read(in))...};
    }(std::make_index_sequence<N>());
    in.expect(']');
    return list;
  }
};

template <class Item, class Order>
struct Nesting<std::map<std::string, Item, Order>> {
  using Nested = std::map<std::string, detail::Nested<Item>, Order>;
  static void write(NestWriter& out, const std::map<std::string, Item, Order>& map) {
    out.bracket('{');
    for (const auto& [name, item] : map) {
      out.key(name);
      Nesting<Item>::write(out, item);
    }
    out.bracket('}');
  }
  static Nested read(NestReader& in) {
    Nested map;
    for (in.expect('{'); !in.closes('}');) {
      std::string name = in.key();
      map.emplace(std::move(name), Nesting<Item>::read(in));
    }
    return map;
  }
};

template <class Struct>
  requires requires(Struct& x) { x.fields(); }
struct Nesting<Struct> {
  using Nested = Struct;
  using Fields = decltype(std::declval<Struct&>().fields());
  // Any other member would be lost on the way through a trace.
  static_assert([]<class... Items>(std::tuple<Items&...>*) { return (sizeof(Items) + ... + 0) == sizeof(Struct); }(
                    static_cast<Fields*>(nullptr)),
                "fields() must tie every member of the struct");
  static void write(NestWriter& out, const Struct& x) { Nesting<Fields>::write(out, const_cast<Struct&>(x).fields()); }
  static Struct read(NestReader& in) {
    Struct x;
    x.fields() = Nesting<Fields>::read(in);
    return x;
  }
};

template <class T>
Nested<T> rebuild(const Flat& flat) {
  NestReader in(flat);
  return NestingOf<T>::read(in);
}

}  // namespace detail

/// The leaves of a nest, in order, and its structure. A struct opts in with
/// `auto fields() { return std::tie(a, b); }`.
template <class T>
Flat flatten(const T& nest) {
  detail::NestWriter out;
  detail::Nesting<T>::write(out, nest);
  return out.finish();
}

/// The inverse of flatten(). Where T has numbers or tensors, the result has arrays.
template <class T = Nest>
detail::Nested<T> unflatten(Flat flat) {
  return detail::rebuild<T>(detail::marked(std::move(flat)));
}

}  // namespace backflow
