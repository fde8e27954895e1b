// Einsum, as transposes and matrix products.
#include <algorithm>

#include "ops/onnx/matrices.h"

namespace backflow::onnx {
namespace {

// The axes of an ellipsis become one, with this label. It sorts before all letters.
constexpr char kEllipsis = '.';

// A tensor with one label for each axis.
struct Term {
  Value value;
  std::string labels;
};

bool has(std::string_view labels, char label) { return labels.find(label) != std::string_view::npos; }

template <class Test>
std::string those(std::string labels, Test test) {
  std::erase_if(labels, [&](char label) { return !test(label); });
  return labels;
}

std::string read_labels(std::string text) {
  if (const size_t dots = text.find("..."); dots != std::string::npos) text.replace(dots, 3, 1, '\0');
  for (char& label : text) {
    if (label == '\0') {
      label = kEllipsis;
    } else if ((label < 'a' || label > 'z') && (label < 'A' || label > 'Z')) {
      fail("a term of the equation may hold letters and one ellipsis, but not {}", quote({&label, 1}));
    }
  }
  return text;
}

struct Equation {
  explicit Equation(std::string_view given) {
    const std::string text = those(std::string(given), [](char c) { return c != ' ' && c != '\0'; });
    const size_t arrow = std::min(text.find("->"), text.size());
    std::string all;
    for (size_t start = 0; start <= arrow;) {
      const size_t end = std::min(text.find(',', start), arrow);
      all += inputs.emplace_back(read_labels(text.substr(start, end - start)));
      start = end + 1;
    }
    if (arrow == text.size()) {
      output = those(all, [&](char label) { return label != kEllipsis && std::ranges::count(all, label) == 1; });
      std::sort(output.begin(), output.end());
      output.insert(0, 1, kEllipsis);
    } else {
      output = read_labels(text.substr(arrow + 2));
    }
    if (!has(all, kEllipsis)) std::erase(output, kEllipsis);
    for (const char label : output) {
      if (has(all, label) && std::ranges::count(output, label) == 1) continue;
      fail("the label {} of the result must be there once, and in an operand", quote({&label, 1}));
    }
  }

  std::vector<std::string> inputs;
  std::string output;
};

// The dimensions of x before, in and after the ellipsis of its labels.
std::array<Value, 3> around_ellipsis(Value x, const std::string& labels) {
  const auto before = static_cast<int64_t>(labels.find(kEllipsis));
  const int64_t after = std::ssize(labels) - before - 1;
  const int64_t end = after == 0 ? kToEnd : -after;
  return {dimensions(x, 0, before), dimensions(x, before, end), dimensions(x, end)};
}

Value ones(Value count) { return broadcast(scalar_like(count, 1), count); }

// The shape that two shapes broadcast to. If they do not, broadcasting to this one fails.
Value common_shape(Value a, Value b) {
  const Value rank = emit(kMax, {shape_of(a), shape_of(b)});
  const Value first = join({ones(rank - shape_of(a)), a});
  const Value second = join({ones(rank - shape_of(b)), b});
  return select(equal(first, scalar_like(a, 1)), second, first);
}

// Gives each term one axis for its ellipsis. Returns the shape that this stands for, or null if there is none.
Value merge_ellipses(std::vector<Term>& terms) {
  Value common;
  for (const Term& term : terms) {
    if (!has(term.labels, kEllipsis)) continue;
    const Value own = around_ellipsis(term.value, term.labels)[1];
    common = common ? common_shape(common, own) : own;
  }
  for (Term& term : terms) {
    if (!has(term.labels, kEllipsis)) continue;
    const auto [before, own, after] = around_ellipsis(term.value, term.labels);
    const Value aligned = reshape(term.value, join({before, ones(shape_of(common) - shape_of(own)), own, after}));
    const Value spread = broadcast(aligned, join({before, common, after}));
    term.value = reshape(spread, join({before, product_of(common), after}));
  }
  return common;
}

Value arranged(const Term& term, std::string_view labels) {
  if (term.labels == labels) return term.value;
  std::vector<int64_t> order;
  order.reserve(labels.size());
  for (const char label : labels) order.push_back(static_cast<int64_t>(term.labels.find(label)));
  return transpose(term.value, order);
}

void take_diagonals(Term& term) {
  for (size_t first = 0; first < term.labels.size(); ++first) {
    const char label = term.labels[first];
    for (size_t second = term.labels.rfind(label); second != first; second = term.labels.rfind(label)) {
      const Value x = term.value;
      const auto i = static_cast<int64_t>(first);
      const auto j = static_cast<int64_t>(second);
      const Value places = positions(x, i);
      const Value is_square = equal(extent(x, i), extent(x, j));
      const Value checked = require(places, is_square, "the axes of a diagonal must be equally long");
      const Value shape = join({dimensions(x, 0, j), integers(x.graph(), {1}), dimensions(x, j + 1)});
      const Value diagonal = emit(kGatherElements, {x, broadcast(checked, shape)}, {{"axis", j}});
      term.value = emit(kSqueeze, {diagonal, integers(x.graph(), {j})});
      term.labels.erase(second, 1);
    }
  }
}

void sum_all_but(Term& term, std::string_view needed) {
  std::vector<int64_t> axes;
  for (int64_t axis = 0; axis < std::ssize(term.labels); ++axis) {
    if (!has(needed, term.labels[axis])) axes.push_back(axis);
  }
  if (axes.empty()) return;
  term.value = emit(kReduceSum, {term.value, integers(term.value.graph(), axes)});
  term.labels = those(term.labels, [&](char label) { return has(needed, label); });
}

// With an axis of one element for each label that it lacks.
Value spread_over(const Term& term, const std::string& labels) {
  std::vector<int64_t> added;
  for (int64_t axis = 0; axis < std::ssize(labels); ++axis) {
    if (!has(term.labels, labels[axis])) added.push_back(axis);
  }
  const Value x = arranged(term, those(labels, [&](char label) { return has(term.labels, label); }));
  return added.empty() ? x : emit(kUnsqueeze, {x, integers(x.graph(), added)});
}

Value dims_of(const Term& term, std::string_view labels) {
  std::vector<Value> dims{integers(term.value.graph(), {})};
  dims.reserve(labels.size() + 1);
  for (const char label : labels) dims.push_back(extent(term.value, static_cast<int64_t>(term.labels.find(label))));
  return join(dims);
}

Term contract(Term a, Term b, const std::string& needed) {
  sum_all_but(a, needed + b.labels);
  sum_all_but(b, needed + a.labels);
  const std::string batch = those(a.labels, [&](char label) { return has(b.labels, label) && has(needed, label); });
  const std::string inner = those(a.labels, [&](char label) { return !has(needed, label); });
  const std::string rows = those(a.labels, [&](char label) { return !has(b.labels, label); });
  const std::string columns = those(b.labels, [&](char label) { return !has(a.labels, label); });

  if (inner.empty()) {
    const std::string all = batch + rows + columns;
    const Value left = spread_over(a, all);
    return {left * spread_over(b, all), all};
  }
  const Value inner_of_a = dims_of(a, inner);
  const Value depth = common_shape(inner_of_a, dims_of(b, inner));
  // The product reads either layout, so the operand keeps the one that it is nearer to.
  const auto as_matrices = [&](const Term& term, const std::string& outer) {
    const bool ends_inner = !has(outer, term.labels.back());
    const Value leading = dims_of(term, batch);
    std::array<Value, 2> dims{dims_of(term, outer), depth};
    if (!ends_inner) std::swap(dims[0], dims[1]);
    const Value ordered = arranged(term, batch + (ends_inner ? outer + inner : inner + outer));
    const Value spread = broadcast(ordered, join({leading, dims[0], dims[1]}));
    return std::pair(reshape(spread, join({leading, product_of(dims[0]), product_of(dims[1])})), ends_inner);
  };
  const auto [left, left_ends_inner] = as_matrices(a, rows);
  const auto [right, right_ends_inner] = as_matrices(b, columns);
  const Value result = matmul(left, right, !left_ends_inner, right_ends_inner);
  return {reshape(result, join({dimensions(result, 0, -2), dims_of(a, rows), dims_of(b, columns)})),
          batch + rows + columns};
}

}  // namespace

Value einsum(std::string_view equation, ValueList operands) {
  const auto [inputs, output] = Equation(equation);
  if (inputs.size() != operands.size()) fail("the equation has {} operands, not {}", inputs.size(), operands.size());
  std::vector<Term> terms;
  terms.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Value x = operands[i];
    if (has(inputs[i], kEllipsis)) {
      const Value suffices = less_equal(number(x.graph(), std::ssize(inputs[i]) - 1), rank_of(x));
      x = reshape(x, require(shape_of(x), suffices, "an operand has fewer axes than its term has labels"));
    } else {
      x = expect_rank(x, static_cast<int>(inputs[i].size()), "an operand");
    }
    terms.push_back({x, inputs[i]});
  }
  const Value ellipsis = merge_ellipses(terms);
  for (Term& term : terms) take_diagonals(term);

  Term result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string needed = output;
    for (size_t later = i + 1; later < terms.size(); ++later) needed += terms[later].labels;
    result = contract(result, terms[i], needed);
  }
  sum_all_but(result, output);
  const Value y = arranged(result, output);
  if (!has(output, kEllipsis)) return y;
  const std::array<Value, 3> dims = around_ellipsis(y, output);
  return reshape(y, join({dims[0], ellipsis, dims[2]}));
}

}  // namespace backflow::onnx
