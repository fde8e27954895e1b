// What is fuzzed. libFuzzer drives these through driver.cc, and fuzz_test.cc does so briefly in every build.
#pragma once

#include <backflow/net.h>

#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace backflow::fuzz {

/// A broken promise. An Error is none: it is the right answer to most inputs.
class Finding : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  size_t below(size_t bound) { return random_() % bound; }
  bool chance(size_t one_in) { return below(one_in) == 0; }
  template <class List>
  decltype(auto) pick(List&& list) {
    return std::data(list)[below(std::size(list))];
  }
  /// Mostly small, and sometimes at the edge of a type.
  int64_t integer();
  double real();

 private:
  std::mt19937 random_;
};

struct Target {
  std::string_view name;
  void (*take)(const std::string& bytes);
  /// Valid inputs to start from.
  std::vector<std::string> (*seeds)();
  /// For a format whose structure changes to its bytes would rarely keep. `other` is another input, to borrow from.
  std::string (*mutate)(const std::string& bytes, const std::string& other, Dice& dice) = nullptr;
};

/// Throws if there is none of that name.
const Target& target_called(std::string_view name);
std::span<const Target> targets();

/// Gives the input to the target, under limits that keep it quick. Throws whatever is not an Error.
void try_input(const Target& target, const std::string& bytes);

/// Runs a net on its initializers, differentiates and exports it, and holds the results against each other.
void exercise(Net net);

/// One change that keeps a net likely to run.
void mutate_net(Net& net, const Net& other, Dice& dice);
/// The same for the fields of an ONNX file.
std::string mutate_onnx(const std::string& bytes, const std::string& other, Dice& dice);

std::vector<std::string> array_seeds();
std::vector<std::string> table_seeds();
std::vector<std::string> word_seeds();
std::vector<std::string> netdef_seeds();
std::vector<std::string> onnx_seeds();
std::vector<std::string> program_seeds();
std::vector<std::string> scalar_seeds();

}  // namespace backflow::fuzz
