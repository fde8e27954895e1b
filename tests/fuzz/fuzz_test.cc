// A short, seeded run of each fuzzing target. BACKFLOW_MUTATIONS=100000 asks for a longer one.
#include <backflow/error.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "tests/fuzz/targets.h"

namespace backflow::fuzz {
namespace {

std::string mutated(const Target& target, std::string bytes, const std::string& other, Dice& dice) {
  if (target.mutate != nullptr) return target.mutate(bytes, other, dice);
  const size_t place = dice.below(bytes.size());
  const size_t length = dice.below(3);
  return bytes.replace(place, length, other, dice.below(other.size()), length);
}

class Fuzzing : public testing::TestWithParam<Target> {};

TEST_P(Fuzzing, TakesItsSeedsAndSurvivesTheirMutations) {
  const Target& target = GetParam();
  const std::vector<std::string> seeds = target.seeds();
  for (const std::string& seed : seeds) EXPECT_NO_THROW(target.take(seed));
  const char* asked = std::getenv("BACKFLOW_MUTATIONS");
  const unsigned count = asked == nullptr ? 30 : std::stoul(asked);
  for (unsigned seed = 0; seed < count; ++seed) {
    Dice dice(seed);
    const std::string bytes = mutated(target, seeds[seed % seeds.size()], seeds[seed / 3 % seeds.size()], dice);
    EXPECT_NO_THROW(try_input(target, bytes)) << "mutation " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Fuzzing, testing::ValuesIn(targets().begin(), targets().end()),
                         [](const auto& each) { return std::string(each.param.name); });

}  // namespace
}  // namespace backflow::fuzz
