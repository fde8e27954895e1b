// The order in which a batch of sequences is worked through.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace backflow::kernels {

/// Throws unless each length is from `least` to `steps`.
void check_lengths(std::span<const int64_t> lengths, int64_t least, int64_t steps);
/// Throws unless the sizes are positive, never rise, and add up to `rows`. A negative `rows` allows any sum.
void check_batch_sizes(std::span<const int64_t> sizes, int64_t rows);

/// Ranks the sequences, longest first and else in their order, so that those still running at a step are the first so
/// many. Each step of each sequence gets a row: all first steps by rank, then all second steps, and so on. Padding
/// gets none. In reverse, the first step of a sequence is its last element.
class Schedule {
 public:
  /// For data of the shape [steps, batch, ...]. Both throw if the numbers do not fit, and reuse their memory.
  void plan_padded(int64_t steps, std::span<const int64_t> lengths, bool reverse);
  /// For data of the shape [rows, ...].
  void plan_packed(int64_t rows, std::span<const int64_t> batch_sizes, bool reverse);

  int64_t batch() const { return std::ssize(ranked_); }
  int64_t steps() const { return batch() == 0 ? 0 : length(0); }
  int64_t rows() const { return std::ssize(places_); }
  /// The steps of the data, with those that are padding throughout. 0 for packed data.
  int64_t padded_steps() const { return padded_steps_; }

  int64_t sequence(int64_t rank) const { return ranked_[rank].sequence; }
  int64_t length(int64_t rank) const { return ranked_[rank].length; }
  int64_t running(int64_t step) const { return first_rows_[step + 1] - first_rows_[step]; }
  int64_t row(int64_t step, int64_t rank) const { return first_rows_[step] + rank; }
  /// Where a row lies in the data, counted in rows.
  int64_t place(int64_t row) const { return places_[row]; }
  /// Whether each row is its own place.
  bool is_in_place() const { return in_place_; }

 private:
  struct Ranked {
    int64_t sequence, length;
  };

  void number_rows(bool packed, bool reverse);

  std::vector<Ranked> ranked_;
  std::vector<int64_t> first_rows_, places_;
  int64_t padded_steps_ = 0;
  bool in_place_ = true;
};

}  // namespace backflow::kernels
