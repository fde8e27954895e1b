// The work of attention on one block of queries. A strip has a row for each key and a lane for each query, so a
// softmax needs no sum across lanes, and no product needs the transpose of the keys or the values.
#if defined(BACKFLOW_KERNELS_ATTENTION_STRIP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_ATTENTION_STRIP_INL_H
#undef BACKFLOW_KERNELS_ATTENTION_STRIP_INL_H
#else
#define BACKFLOW_KERNELS_ATTENTION_STRIP_INL_H
#endif

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/attention_blocks-inl.h"
#include "kernels/math-inl.h"
#include "kernels/random_stream.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// exp(x) for x <= 0, in fewer steps than exp_of_negative(). What would be denormal is 0. The error grows with -x, as
/// that of a score does.
HWY_INLINE Bundle<float> weight_of(const Bundle<float>& x) {
  const Vector log2e = splat(std::numbers::log2e_v<float>), shift = rounder<float>() + splat(kExponentBias<float>);
  Bundle<float> raised = each([](Vector v) HWY_ATTR { return at_least(v, splat(-88)); }, x);
  Bundle<float> rounded = each([&](Vector v) HWY_ATTR { return hn::MulAdd(v, log2e, shift); }, raised);
  Bundle<float> rest =
      each([&](Vector v, Vector n) HWY_ATTR { return hn::MulAdd(v, log2e, shift - n); }, raised, rounded);
  const auto finish = [](Vector r, Vector n) HWY_ATTR {
    // 2^r for |r| <= 1/2, within 1.1e-7. In pairs, since the loop waits for its longest chain.
    const Vector square = r * r;
    const Vector high =
        hn::MulAdd(polynomial(r, 0.009671513f, 0.0013264727f), square, polynomial(r, 0.24022242f, 0.055507336f));
    const Vector power = hn::MulAdd(high, square, polynomial(r, 1.0f, 0.693147f));
    return power * hn::BitCast(kFloats, hn::ShiftLeft<kFractionBits<float>>(bits_of(n)));
  };
  return each(finish, rest, rounded);
}
HWY_INLINE Bundle<double> weight_of(const Bundle<double>& x) { return exp_of_negative(x); }

template <class T>
class Strip {
 public:
  using V = VectorOf<T>;
  using enum Attention::Part;

  Strip(const Attention& form, const AttentionInputs<T>& inputs, bool is_gradient) : form_(form), in_(inputs) {
    const int64_t width = round_up(form.width, kLineOf<T>), value_width = round_up(form.value_width, kLineOf<T>);
    const int64_t lanes = round_up(std::min(form.queries, kQueryBlock), kLineOf<T>);
    const int64_t keys = form.keys + kBundleSize, widest = std::max(width, value_width);
    const bool drops = in_.random_key != nullptr;
    const int64_t strips = drops ? 3 : is_gradient ? 2 : 1;
    thread_local Scratch<T> scratch;
    k_ = {scratch.reserve((keys + kQueryBlock) * (width + value_width) + kQueryBlock * width +
                          (widest + strips * keys) * lanes),
          width};
    v_ = {k_[keys], value_width};
    q_ = {v_[keys], width};
    y_ = {q_[kQueryBlock], value_width};
    dq_ = {y_[kQueryBlock], width};
    lanes_ = {dq_[kQueryBlock], lanes};
    weights_ = lanes_.from(widest);
    if (strips > 1) slopes_ = weights_.from(keys);
    if (strips > 2) draws_ = slopes_.from(keys);
  }

  /// Takes the keys and values for the blocks that follow.
  void take_keys(const Attention::Offsets& at) {
    take_rows(form_.keys, form_.width, in_.k + at[kK], form_.matrices[kK], k_);
    take_rows(form_.keys, form_.value_width, in_.v + at[kV], form_.matrices[kV], v_);
    if (in_.mask == nullptr) return;
    key_length_ = length_bound(form_.keys, form_.width, k_);
    value_length_ = length_bound(form_.keys, form_.value_width, v_);
  }

  /// `at` is where the block's first query lies.
  HWY_NOINLINE void attend(const Attention::Offsets& at, int64_t queries, T* y) {
    weigh(at, queries, 1);
    if (seen_.size() == 0) clear_held(queries, y_);
    for_chunks([&](Range keys) HWY_ATTR {
      if (in_.random_key != nullptr) {
        for_vectors(keys, [&](int64_t at, int64_t) HWY_ATTR { multiply(weights_.data + at, load(draws_.data + at)); });
      }
      multiply_held(queries, form_.value_width, keys.size(), Factors<T>::transposing(weights_.from(keys.begin)),
                    v_.from(keys.begin), y_, keys.begin > seen_.begin);
    });
    give_rows(queries, form_.value_width, y_, factors_, y + at[kY], form_.matrices[kY]);
  }

  /// Writes the block's gradients of q and of the scores, and adds its share to `dk` and `dv`.
  HWY_NOINLINE void pull_back(const Attention::Offsets& at, int64_t queries, const T* dy,
                              const AttentionGradients<T>& out, HeldRows<T> dk, HeldRows<T> dv) {
    take_rows(queries, form_.value_width, dy + at[kY], form_.matrices[kY], y_);
    weigh(at, queries, in_.mask == nullptr ? 1 : length_bound(queries, form_.value_width, y_));
    lay_in_lanes(y_, form_.value_width);
    HWY_ALIGN T means[kQueryBlock] = {};
    for_chunks([&](Range keys) HWY_ATTR {
      multiply_held(keys.size(), queries, form_.value_width, Factors<T>::of(v_.from(keys.begin)), lanes_,
                    slopes_.from(keys.begin), false);
      normalise(keys, means);
      if (out.v == nullptr) return;
      const HeldRows<T> used = in_.random_key != nullptr ? draws_ : weights_;
      multiply_held(keys.size(), form_.value_width, queries, Factors<T>::of(used.from(keys.begin)), y_,
                    dv.from(keys.begin), true);
    });
    for (int64_t query = 0; query < queries; ++query) {
      if (!is_spoilt_[query] || !(form_.guarded || is_unused(query))) continue;
      fill_lane(weights_, query, 0);
      fill_lane(slopes_, query, 0);
      means[query] = 0;
    }

    if (out.scores != nullptr) fill_floats(queries * form_.keys, 0, out.scores + at[kScores]);
    if (seen_.size() == 0) clear_held(queries, dq_);
    for_chunks([&](Range keys) HWY_ATTR {
      const HeldRows<T> slopes = slopes_.from(keys.begin);
      through_softmax(keys, means);
      if (out.scores != nullptr)
        transpose_strided(keys.size(), queries, slopes.data, slopes.stride, out.scores + at[kScores] + keys.begin,
                          form_.keys);
      if (form_.mask.hides) hide(keys, slopes_);
      if (out.k != nullptr)
        multiply_held(keys.size(), form_.width, queries, Factors<T>::of(slopes), q_, dk.from(keys.begin), true);
      if (out.q == nullptr) return;
      multiply_held(queries, form_.width, keys.size(), Factors<T>::transposing(slopes), k_.from(keys.begin), dq_,
                    keys.begin > seen_.begin);
    });
    if (out.q != nullptr) give_rows<T>(queries, form_.width, dq_, nullptr, out.q + at[kDq], form_.matrices[kDq]);
  }

 private:
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  /// So many keys go through several stages while they are in the first cache. Whole tiles and bundles fill it.
  static constexpr int64_t kChunk = 96;

  template <class F>
  HWY_INLINE void for_chunks(const F& f) const {
    for (int64_t key = seen_.begin; key < seen_.end; key += kChunk) f(Range{key, std::min(key + kChunk, seen_.end)});
  }

  /// Calls `f(offset in a strip, lane)`.
  template <class F>
  HWY_INLINE void for_vectors(Range keys, const F& f) const {
    const int64_t stride = weights_.stride, queries = queries_;
    for (int64_t row = keys.begin * stride; row < keys.end * stride; row += stride) {
      for (int64_t lane = 0; lane < queries; lane += kLanesOf<T>) f(row + lane, lane);
    }
  }

  static HWY_INLINE V multiply(T* x, V factor) {
    const V product = load(x) * factor;
    store(product, x);
    return product;
  }

  void fill_lane(HeldRows<T> strip, int64_t query, T value) const {
    for (int64_t key = seen_.begin; key < seen_.end; ++key) strip[key][query] = value;
  }

  /// A softmax whose gradient is all zeros passes zeros on, even if it is NaN.
  bool is_unused(int64_t query) const {
    int64_t key = seen_.begin;
    while (key < seen_.end && slopes_[key][query] == 0) ++key;
    return key == seen_.end;
  }

  HWY_NOINLINE void lay_in_lanes(HeldRows<T> rows, int64_t columns) {
    for (int64_t i = 0; queries_ % kLanesOf<T> != 0 && i < columns; ++i)
      store(zero<T>(), lanes_[i] + queries_ / kLanesOf<T> * kLanesOf<T>);
    transpose_strided(queries_, columns, rows.data, rows.stride, lanes_.data, lanes_.stride);
  }

  /// Leaves out the keys at either end whose weights are sure to be exactly 0, and to meet only finite numbers. So a
  /// NaN or an infinity behind the mask spreads just as it would if nothing were left out.
  Range keys_that_count(double seed_length) const {
    constexpr double kSafe = 1e30, kVanishing = kIsSingle<T> ? 110 : 750;
    Range keys{0, form_.keys};
    if (mask_ == nullptr) return keys;
    const double score = length_bound(queries_, form_.width, q_) * key_length_;
    if (!(score < kSafe && seed_length * value_length_ / (1 - in_.dropout) < kSafe)) return keys;
    // Two scores differ by twice the bound at most, and rounding their sums with the terms can double that.
    const double least_gap = 4 * score + kVanishing;
    while (keys.size() > 0 && mask_[keys.end - 1] > least_gap) --keys.end;
    while (keys.size() > 0 && mask_[keys.begin] > least_gap) ++keys.begin;
    return keys;
  }

  /// Leaves the softmax of the block's scores as `weights_` times `factors_`.
  HWY_NOINLINE void weigh(const Attention::Offsets& at, int64_t queries, double seed_length) {
    queries_ = queries;
    mask_ = in_.mask == nullptr ? nullptr : in_.mask + at[kMask];
    take_rows(queries, form_.width, in_.q + at[kQ], form_.matrices[kQ], q_);
    lay_in_lanes(q_, form_.width);
    seen_ = keys_that_count(seed_length);
    HWY_ALIGN T largest[kQueryBlock], sums[kQueryBlock] = {};
    std::fill_n(largest, kQueryBlock, std::numeric_limits<T>::lowest());  // Not -inf, which is subtracted from itself.
    for_chunks([&](Range keys) HWY_ATTR {
      multiply_held(keys.size(), queries, form_.width, Factors<T>::of(k_.from(keys.begin)), lanes_,
                    weights_.from(keys.begin), false);
      if (form_.mask.hides) hide(keys, weights_);
      if (mask_ != nullptr) add_terms(keys);
      for (int64_t key = keys.end; key < keys.begin + round_up(keys.size(), kBundleSize); ++key)
        fill_floats(weights_.stride, -kInfinity, weights_[key]);
      raise_largest(keys, largest);
    });
    for_chunks([&](Range keys) HWY_ATTR { exponentiate(keys, largest, sums); });
    std::fill_n(factors_, kQueryBlock, T{1});
    for (int64_t query = 0; query < queries; ++query) {
      is_spoilt_[query] = !(sums[query] > 0);
      if (is_spoilt_[query]) {
        fill_lane(weights_, query, form_.guarded ? 0 : std::numeric_limits<T>::quiet_NaN());
      } else {
        factors_[query] = 1 / sums[query];
      }
    }
    if (in_.random_key != nullptr) draw(at[kScores]);
  }

  HWY_NOINLINE void hide(Range keys, HeldRows<T> strip) const {
    const T *const marks = mask_ + form_.mask.marks_at(), *const shown = mask_ + form_.mask.shown_at();
    const int64_t width = form_.mask.width(), queries = queries_;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      if (marks[key] == 0) continue;
      for (int64_t i = 0; i < queries; i += kLanesOf<T>)
        store(hn::IfThenZeroElse(hn::Eq(load(shown + key * width + i), zero<T>()), load(strip[key] + i)),
              strip[key] + i);
    }
  }

  HWY_NOINLINE void add_terms(Range keys) const {
    const T *const marks = mask_ + form_.mask.marks_at(), *const terms = mask_ + form_.mask.terms_at();
    const int64_t width = form_.mask.width(), queries = queries_;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      if (marks[key] == 0) continue;
      T* const row = weights_[key];
      for (int64_t i = 0; i < queries; i += kLanesOf<T>) store(load(row + i) + load(terms + key * width + i), row + i);
    }
  }

  /// A NaN may be missed here. It reaches the whole softmax through the sum.
  BACKFLOW_KERNEL void raise_largest(Range keys, T* largest) const {
    const HeldRows<T> scores = weights_;
    for (int64_t lane = 0; lane < queries_; lane += kLanesOf<T>) {
      V most = load(largest + lane);
      for (int64_t key = keys.begin; key < keys.end; key += kBundleSize) {
        V local = load(scores[key] + lane);
        BACKFLOW_UNROLL
        for (int i = 1; i < kBundleSize; ++i) local = hn::Max(local, load(scores[key + i] + lane));
        most = hn::Max(most, local);
      }
      store(most, largest + lane);
    }
  }

  BACKFLOW_KERNEL void exponentiate(Range keys, const T* largest, T* sums) const {
    const HeldRows<T> scores = weights_;
    for (int64_t lane = 0; lane < queries_; lane += kLanesOf<T>) {
      V sum = zero<T>();
      for (int64_t key = keys.begin; key < keys.end; key += kBundleSize) {
        Bundle<T> x{};
        BACKFLOW_UNROLL
        for (int i = 0; i < kBundleSize; ++i) x.v[i] = load(scores[key + i] + lane) - load(largest + lane);
        x = weight_of(x);
        BACKFLOW_UNROLL
        for (int i = 0; i < kBundleSize; ++i) {
          store(x.v[i], scores[key + i] + lane);
          sum += x.v[i];
        }
      }
      store(sum + load(sums + lane), sums + lane);
    }
  }

  /// The factors that a DropoutMask of all scores has in these places.
  HWY_NOINLINE void draw(int64_t first) const {
    const RandomStream stream(in_.random_key);
    const int64_t count = seen_.size();
    for (int64_t query = 0; query < queries_; ++query)
      stream.dropout(in_.dropout, first + query * form_.keys + seen_.begin, count, slopes_.data + query * count);
    if (queries_ % kLanesOf<T> != 0) clear_held(count, draws_.from(seen_.begin));
    transpose_strided(queries_, count, slopes_.data, count, draws_[seen_.begin], draws_.stride);
  }

  /// Finishes the weights, and adds up their products with the slopes. With dropout, `draws_` become the weights that
  /// met the values.
  BACKFLOW_KERNEL void normalise(Range keys, T* means) const {
    T *const weights = weights_.data, *const slopes = slopes_.data, *const draws = draws_.data;
    const int64_t stride = weights_.stride;
    const bool drops = in_.random_key != nullptr;
    for (int64_t lane = 0; lane < queries_; lane += kLanesOf<T>) {
      const V factor = load(factors_ + lane);
      V sum = zero<T>();
      for (int64_t at = keys.begin * stride + lane; at < keys.end * stride; at += stride) {
        const V weight = multiply(weights + at, factor);
        if (drops) {
          multiply(slopes + at, load(draws + at));
          multiply(draws + at, weight);
        }
        sum += weight * load(slopes + at);
      }
      store(sum + load(means + lane), means + lane);
    }
  }

  BACKFLOW_KERNEL void through_softmax(Range keys, const T* means) const {
    for_vectors(keys, [means, weights = weights_.data, slopes = slopes_.data](int64_t at, int64_t lane) HWY_ATTR {
      store(load(weights + at) * (load(slopes + at) - load(means + lane)), slopes + at);
    });
  }

  const Attention& form_;
  const AttentionInputs<T>& in_;
  HeldRows<T> k_, v_, q_, y_, dq_;
  HeldRows<T> lanes_;                     // the transpose of q_ or of y_
  HeldRows<T> weights_, slopes_, draws_;  // strips: the slopes are the gradient of the weights, and then of the scores
  double key_length_ = 0, value_length_ = 0;

  // Of the present block.
  int64_t queries_ = 0;
  const T* mask_ = nullptr;
  Range seen_;
  T factors_[kQueryBlock] = {};
  bool is_spoilt_[kQueryBlock] = {};  // whether the query's softmax is NaN
};

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
