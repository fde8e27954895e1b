// Fitting what a file holds to the blob that it feeds.
#include <fmt/ranges.h>

#include <algorithm>

#include "controlflow/constructs.h"
#include "controlflow/dataflow.h"
#include "controlflow/declared_types.h"
#include "jobs/job.h"
#include "ops/type_rules.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

// A table has no element type of its own. Where the model declares none either, its weights show the precision.
DType type_for_table(const detail::Job& job, const std::string& blob) {
  const Net& model = job.model();
  if (const auto declared = model.types.find(blob); declared != model.types.end()) return declared->second.dtype;
  const auto has = [&](DType dtype) {
    const auto is_of_type = [&](const auto& named) { return named.second.dtype() == dtype; };
    return std::ranges::any_of(job.parameters, is_of_type) || std::ranges::any_of(job.fed, is_of_type) ||
           std::ranges::any_of(model.types, [&](const auto& named) { return named.second.dtype == dtype; });
  };
  if (!has(DType::kFloat64)) return DType::kFloat32;
  // A criterion takes its target in any type.
  if (blob == job.options.target && std::ranges::count(free_inputs(model), blob) == 0) return DType::kFloat64;
  bool mixes_types = has(DType::kFloat32);
  for_each_operator(model, [&](const Operator& op) { mixes_types |= op.type.starts_with("Cast"); });
  return mixes_types ? DType::kFloat32 : DType::kFloat64;
}

Tensor read_array(const detail::Job& job, const Source& source) {
  const auto known = job.encodings.find(source.blob);
  if (known != job.encodings.end() && !known->second.mean.empty()) {
    job.warn(fmt::format("{} was trained on standardised columns, but the array {} is fed as it is", quote(source.blob),
                         source.path));
  }
  TensorMap one{{source.blob, std::get<Tensor>(source.content)}};
  narrow_to_declared_types(job.net, one);
  return one.begin()->second;
}

// A stray spelling is a category of its own, which a mere mismatch of shapes would not show.
void check_categories(const Source& source, const Encoding& encoding, int64_t width, const TensorType& type) {
  constexpr size_t kMostListed = 20;
  if (encoding.categories.empty() || !type.shape || type.shape->rank() != 2) return;
  const int64_t wanted = (*type.shape)[1];
  if (wanted < 0 || wanted == width) return;
  std::string listed;
  for (size_t column = 0; column < encoding.columns.size(); ++column) {
    const std::vector<std::string>& all = encoding.categories[column];
    if (all.empty()) continue;
    std::vector<std::string> shown(std::min(all.size(), kMostListed));
    std::transform(all.begin(), all.begin() + std::ssize(shown), shown.begin(), quote);
    listed += fmt::format("\n  {} has {} categories: {}{}", quote(encoding.columns[column]), all.size(),
                          fmt::join(shown, ", "), all.size() > kMostListed ? " and more" : "");
  }
  fail("{} gives {} features, but the model's {} takes {}{}", source.path, width, quote(source.blob), wanted, listed);
}

Tensor as_declared(Tensor cells, const TensorType& type) {
  const DType wider = is_float(cells.dtype()) ? DType::kFloat64 : DType::kInt64;
  if (type.dtype == wider) cells = cells.cast(wider);
  const bool is_one_column = cells.rank() == 2 && cells.shape()[1] == 1;
  return is_one_column && type.shape && type.shape->rank() == 1 ? cells.reshaped({cells.size()}) : cells;
}

}  // namespace

Tensor detail::Job::read(const Source& source, EncodingOptions asked) {
  if (source.table() == nullptr) return read_array(*this, source);
  asked.dtype = type_for_table(*this, source.blob);
  // Integers are mostly indices, which have no mean.
  if (!is_float(asked.dtype)) asked = {.dtype = asked.dtype};
  Encoding encoding = encoding_for(source, encodings, asked);
  // A run goes on with the data that it began with. The first release took "Unnamed: 0" for a feature, and rounded
  // every cell to float32.
  const auto begun = begun_with.find(source.blob);
  if (begun != begun_with.end() && is_same_request(begun->second, encoding)) encoding = begun->second;
  if (options.criterion == Criterion::kCrossEntropy && source.blob == options.target && encoding.classes.empty() &&
      is_float(encoding.dtype)) {
    fail("cross-entropy needs a column of classes: feed {} as {}", quote(source.blob),
         quote(fmt::format("{}:{}@class", source.path, encoding.columns[0])));
  }
  if (source.blob == options.target && !encodings.contains(source.blob) &&
      std::ranges::count(encoding.classes, "-100") > 0) {
    warn(fmt::format("in {}, -100 is the name of a class like any other. To ignore those labels, feed {} as an array.",
                     source.path, quote(source.blob)));
  }
  Tensor cells = encode(*source.table(), encodings[source.blob] = std::move(encoding));
  const auto declared = net.types.find(source.blob);
  if (declared == net.types.end()) return cells;
  TensorType type = declared->second;
  if (type.shape && is_mapped(source.blob)) type.shape = Shape{kUnknownDim} + *type.shape;
  if (cells.rank() == 2) check_categories(source, encodings[source.blob], cells.shape()[1], type);
  return as_declared(std::move(cells), type);
}

}  // namespace backflow
