// Compiled functions.
#include <backflow/program.h>

#include <cmath>
#include <list>
#include <new>

#include "controlflow/dataflow.h"
#include "runtime/access.h"
#include "runtime/fail.h"
#include "trace/compiled.h"
#include "trace/derivatives.h"

namespace backflow {

using detail::Capture;
using detail::FlatVjp;
using detail::Inside;
using detail::NestWriter;
using detail::Recording;
using detail::Tracer;

namespace {

// A forward program that leaves in its workspace all that the backward programs read.
class Passes {
 public:
  Passes(const Recording& recording, const Flat& arguments, const JitOptions& options)
      : selection_(recording.result, recording.result.leaves.size(), arguments, arguments.leaves.size()),
        order_count_(std::max(options.nderivs, 1)) {
    for (const Capture& capture : recording.dependencies.parameters) {
      if (capture.is_trained) selection_.parameters.push_back(capture);
    }
    detail::Derivatives derivatives(recording.net, selection_, detail::is_inference_only(arguments) ? 0 : order_count_);
    orders_ = std::move(derivatives.orders);
    std::vector<std::string> kept = recording.fetches();
    const std::set<std::string> at_hand = detail::blobs_in(derivatives.forward);
    for (detail::Derivatives::Order& order : orders_) {
      Net net = std::move(order.net);
      for (std::string& blob : free_inputs(net)) {
        if (at_hand.contains(blob)) kept.push_back(std::move(blob));
      }
      backward_.push_back(compile(std::move(net), {order.gradients, false, options.threads}));
    }
    forward_ = compile(std::move(derivatives.forward), {std::move(kept), false, options.threads});
  }

  int count() const { return static_cast<int>(orders_.size()); }

  static FlatVjp run(const std::shared_ptr<const Passes>& passes, const Recording& recording, const Flat& arguments) {
    const auto saved = std::make_shared<Workspace>();
    recording.feed(arguments, *saved);
    // Before the forward pass, since its tapes may hold an input too.
    for (const std::string& name : saved->names()) saved->set(name, detail::Access::owned(saved->tensor(name)));
    passes->forward_->run(*saved);
    const Flat result = recording.collect(*saved);
    const auto run_order = [passes, saved](const std::vector<Arrays>& seeds) { return passes->pull(*saved, seeds); };
    return {result, make_pullback(arguments, result, passes->selection_, passes->order_count_, passes->orders_.size(),
                                  run_order)};
  }

 private:
  Arrays pull(const Workspace& saved, const std::vector<Arrays>& seeds) const {
    if (Tracer::current() != nullptr)
      fail("a pullback from outside a trace cannot be called in one; call vjp() there too");
    Workspace workspace(&saved);
    for (size_t k = 0; k < seeds.size(); ++k) {
      for (size_t i = 0; i < seeds[k].size(); ++i) workspace.set(orders_[k].seeds[i], seeds[k][i].tensor());
    }
    backward_[seeds.size() - 1].run(workspace);
    Arrays gradients;
    for (const std::string& blob : orders_[seeds.size() - 1].gradients) gradients.emplace_back(workspace.tensor(blob));
    return gradients;
  }

  detail::Selection selection_;
  int order_count_;
  std::vector<detail::Derivatives::Order> orders_;
  std::optional<Program> forward_;
  std::vector<Program> backward_;
};

// What a trace is for. The parameters and modes complete it, but only tracing shows which of them are used.
class Signature {
 public:
  Signature(NestWriter& arguments, const std::type_info& types)
      : types_(types), descriptor_(arguments.marked_descriptor()) {
    for (const NestWriter::Leaf& x : arguments.leaves()) {
      leaves_.push_back({leaf_dtype(x), is_number_leaf(x), leaf_shape(x)});
    }
  }

  bool fits(const std::string& descriptor, std::span<const NestWriter::Leaf> leaves,
            const std::type_info& types) const {
    const auto is_alike = [](const LeafType& type, const NestWriter::Leaf& x) {
      return type.dtype == leaf_dtype(x) && type.is_number == is_number_leaf(x) && type.shape == leaf_shape(x);
    };
    return types == types_ && descriptor == descriptor_ && std::ranges::equal(leaves_, leaves, is_alike);
  }

 private:
  struct LeafType {
    DType dtype;
    bool is_number;
    Shape shape;
  };

  static const Shape& leaf_shape(const NestWriter::Leaf& x) {
    static constinit const Shape kScalar;
    return x.array != nullptr ? x.array->shape() : x.tensor != nullptr ? x.tensor->shape() : kScalar;
  }

  const std::type_info& types_;
  std::string descriptor_;
  std::vector<LeafType> leaves_;
};

class Entry {
 public:
  Entry(Signature key, const detail::FlatFunction& f, const Flat& arguments, const JitOptions& options)
      : signature(std::move(key)), recording(f, arguments), compiled(recording, options.threads), options_(options) {
    if (options.nderivs > 0) passes_for(arguments);
  }

  FlatVjp run_for_pullback(const Flat& arguments) { return Passes::run(passes_for(arguments), recording, arguments); }
  int derivatives() {
    const std::lock_guard lock(mutex_);
    return passes_ == nullptr ? 0 : passes_->count();
  }

  const Signature signature;
  const Recording recording;
  const detail::CompiledRecording compiled;

 private:
  std::shared_ptr<const Passes> passes_for(const Flat& arguments) {
    const std::lock_guard lock(mutex_);
    if (passes_ == nullptr) passes_ = std::make_shared<const Passes>(recording, arguments, options_);
    return passes_;
  }

  const JitOptions options_;
  std::mutex mutex_;
  std::shared_ptr<const Passes> passes_;
};

// The parameters of some traces, and the random state, as they were when it was made.
class Checkpoint {
 public:
  Checkpoint(std::initializer_list<const Recording*> recordings) : key_(detail::random_key()) {
    for (const Recording* recording : recordings) {
      for (const Capture& capture : recording->dependencies.parameters) {
        values_.emplace_back(capture.parameter, capture.parameter.tensor());
      }
    }
  }
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  ~Checkpoint() { restore(); }

  /// Returns what it overwrites.
  NamedArrays restore() const {
    NamedArrays changed;
    for (const auto& [parameter, value] : values_) changed[parameter.name()] = Inside::state(parameter)->load();
    for (const auto& [parameter, value] : values_) Inside::state(parameter)->store(value);
    detail::random_key() = key_;
    return changed;
  }

 private:
  Tensor key_;
  std::vector<std::pair<Parameter, Tensor>> values_;
};

bool is_close(const Tensor& actual, const Tensor& expected) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) return false;
  if (!is_float(actual.dtype())) return actual == expected;
  const Tensor got = actual.cast(DType::kFloat64), wanted = expected.cast(DType::kFloat64);
  double scale = 1;
  for (const double x : wanted.values<double>()) scale = std::isfinite(x) ? std::max(scale, std::abs(x)) : scale;
  const double tolerance = scale * (actual.dtype() == DType::kFloat32 ? 1e-4 : 1e-9);
  return std::ranges::equal(got.values<double>(), wanted.values<double>(), [&](double a, double b) {
    return a == b || std::abs(a - b) <= tolerance || (std::isnan(a) && std::isnan(b));
  });
}

void require_close(const Flat& compiled, const Flat& expected, std::string_view what) {
  if (detail::structure_of(compiled.descriptor) != detail::structure_of(expected.descriptor)) {
    fail("the {} are {} when compiled, but should be {}", what, compiled.descriptor, expected.descriptor);
  }
  for (size_t i = 0; i < compiled.leaves.size(); ++i) {
    const Tensor wanted = detail::adapted(expected.leaves[i], compiled.leaves[i]).tensor();
    if (is_close(compiled.leaves[i].tensor(), wanted)) continue;
    fail(
        "leaf {} of the {} {} is {} when compiled, but should be {}. Has something that the function captures changed "
        "since it was traced?",
        i, what, compiled.descriptor, to_string(compiled.leaves[i]), to_string(wanted));
  }
}

}  // namespace

class TraceCache::Impl {
 public:
  explicit Impl(const JitOptions& settings) : options(settings) {
    if (options.nderivs < 0) fail("nderivs cannot be {}", options.nderivs);
    if (options.capacity == 0) fail("the cache must have room for a trace; set_enabled(false) switches it off");
  }

  static auto matching(NestWriter& arguments, const std::type_info& types) {
    return [&descriptor = arguments.marked_descriptor(), leaves = arguments.leaves(),
            &types](const std::shared_ptr<Entry>& entry) {
      return entry->signature.fits(descriptor, leaves, types) && entry->recording.is_current();
    };
  }

  std::shared_ptr<Entry> make_entry(const Call& call) const {
    NestWriter arguments(call.arguments);
    return std::make_shared<Entry>(Signature(arguments, call.types), call.function, call.arguments, options);
  }

  // Tracing runs the user's code, so it holds no lock.
  std::shared_ptr<Entry> add_entry(const Call& call) {
    std::shared_ptr<Entry> entry = make_entry(call);
    NestWriter arguments(call.arguments);
    const std::lock_guard lock(mutex);
    entries.remove_if(matching(arguments, call.types));
    entries.push_front(entry);
    if (entries.size() > options.capacity) entries.pop_back();
    return entry;
  }

  /// Null on a miss, which it leaves to the caller to count.
  std::shared_ptr<Entry> look_up(NestWriter& arguments, const std::type_info& types) {
    const auto matches = matching(arguments, types);
    const std::lock_guard lock(mutex);
    const auto found = std::ranges::find_if(entries, matches);
    if (found == entries.end()) return nullptr;
    ++hits;
    entries.splice(entries.begin(), entries, found);
    return entries.front();
  }

  std::shared_ptr<Entry> entry_for(const Call& call) {
    if (!is_enabled) return make_entry(call);
    NestWriter arguments(call.arguments);
    if (std::shared_ptr<Entry> entry = look_up(arguments, call.types)) return entry;
    ++misses;
    return add_entry(call);
  }

  const JitOptions options;
  std::atomic<bool> is_enabled = true;
  std::atomic<int64_t> misses = 0;
  std::mutex mutex;
  int64_t hits = 0;
  std::list<std::shared_ptr<Entry>> entries;  // the last used first
};

TraceCache::TraceCache(const JitOptions& options) : impl_(std::make_shared<Impl>(options)) {}

int64_t TraceCache::hits() const {
  const std::lock_guard lock(impl_->mutex);
  return impl_->hits;
}

int64_t TraceCache::misses() const { return impl_->misses; }

size_t TraceCache::size() const {
  const std::lock_guard lock(impl_->mutex);
  return impl_->entries.size();
}

int TraceCache::derivatives() const {
  const std::lock_guard lock(impl_->mutex);
  int count = 0;
  for (const std::shared_ptr<Entry>& entry : impl_->entries) count += entry->derivatives();
  return count;
}

void TraceCache::clear() const {
  const std::lock_guard lock(impl_->mutex);
  impl_->entries.clear();
}

void TraceCache::set_enabled(bool enabled) const { impl_->is_enabled = enabled; }

struct TraceCache::Hit::State {
  State(std::shared_ptr<Entry>&& found, const NestWriter& arguments)
      : entry(std::move(found)), call(entry->compiled, arguments) {}

  std::shared_ptr<Entry> entry;
  detail::CompiledRecording::Call call;
};

TraceCache::Hit::Hit(const TraceCache& cache, NestWriter& arguments, const std::type_info& types) {
  static_assert(sizeof(State) <= sizeof(state_));
  if (Tracer::current() != nullptr || !cache.impl_->is_enabled) return;
  if (std::shared_ptr<Entry> entry = cache.impl_->look_up(arguments, types)) {
    result_ = &(new (state_.data()) State(std::move(entry), arguments))->call.result;
  }
}

TraceCache::Hit::~Hit() {
  if (result_ != nullptr) std::destroy_at(std::launder(reinterpret_cast<State*>(state_.data())));
}

Flat TraceCache::run(const Call& call) const {
  if (Tracer::current() != nullptr || !impl_->is_enabled) return call.function(call.arguments);
  return impl_->entry_for(call)->compiled.run(call.arguments);
}

FlatVjp TraceCache::run_for_pullback(const Call& call) const {
  if (Tracer::current() != nullptr) {
    return detail::vjp_in_trace(call.function, call.arguments, std::max(impl_->options.nderivs, 1));
  }
  return impl_->entry_for(call)->run_for_pullback(call.arguments);
}

bool TraceCache::holds(const Call& call) const {
  NestWriter arguments(call.arguments);
  const std::lock_guard lock(impl_->mutex);
  return std::ranges::any_of(impl_->entries, Impl::matching(arguments, call.types));
}

void TraceCache::renew(const Call& call) const {
  if (impl_->is_enabled) impl_->add_entry(call);
}

// Eager calls keep no history, so the gradients to compare with are those of a new trace in the reference interpreter.
void TraceCache::compare(const Call& call) const {
  detail::refuse_in_trace("verify a function");
  const std::shared_ptr<Entry> entry = impl_->entry_for(call);
  const Recording fresh(call.function, call.arguments);
  const Checkpoint checkpoint{&entry->recording, &fresh};

  const Flat eager = call.function(call.arguments);
  const Flat eager_parameters = flatten(checkpoint.restore());
  Flat seeds = entry->compiled.run(call.arguments);
  require_close(seeds, eager, "results");
  require_close(flatten(checkpoint.restore()), eager_parameters, "parameters");
  if (detail::is_inference_only(call.arguments)) return;

  for (Array& seed : seeds.leaves) {
    if (is_float(seed.dtype())) seed = random_normal(seed.shape(), seed.dtype());
  }
  checkpoint.restore();
  const Flat compiled = entry->run_for_pullback(call.arguments).second({seeds}, true);
  checkpoint.restore();
  const Recording reference(
      [&](const Flat& arguments) { return detail::vjp_in_trace(call.function, arguments, 1).second({seeds}, true); },
      call.arguments);
  Workspace workspace;
  reference.feed(call.arguments, workspace);
  backflow::run(reference.net, workspace);
  require_close(compiled, reference.collect(workspace), "gradients");
}

}  // namespace backflow
