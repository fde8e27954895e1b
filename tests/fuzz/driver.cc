// libFuzzer's entry points. It passes over flags that start with two dashes:
//
//   fuzzer --target=NAME --seeds=FOLDER   writes the target's seeds there
//   fuzzer --target=NAME FOLDER           fuzzes
#include <backflow/error.h>
#include <fmt/format.h>

#include <cstdlib>

#include "runtime/file.h"
#include "tests/fuzz/targets.h"

namespace {

const backflow::fuzz::Target* chosen = nullptr;

std::string as_text(const uint8_t* data, size_t size) { return {reinterpret_cast<const char*>(data), size}; }

// 0 if there is no such mutation, or it does not fit.
size_t write_mutation(const std::string& bytes, const std::string& other, uint8_t* out, size_t room, unsigned seed) {
  if (chosen->mutate == nullptr) return 0;
  backflow::fuzz::Dice dice(seed);
  try {
    const std::string mutated = chosen->mutate(bytes, other, dice);
    return mutated.size() > room ? 0 : mutated.copy(reinterpret_cast<char*>(out), room);
  } catch (const backflow::Error&) {
    return 0;
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer names them.
extern "C" {

size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const auto flag = [&](std::string_view start) {
    for (const std::string_view word : std::span(*argv, *argc)) {
      if (word.starts_with(start)) return word.substr(start.size());
    }
    return std::string_view();
  };
  chosen = &backflow::fuzz::target_called(flag("--target="));
  const std::string_view folder = flag("--seeds=");
  if (folder.empty()) return 0;
  int count = 0;
  for (const std::string& seed : chosen->seeds())
    backflow::write_file(fmt::format("{}/seed-{}", folder, ++count), seed);
  std::exit(0);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  backflow::fuzz::try_input(*chosen, as_text(data, size));
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  const std::string bytes = as_text(data, size);
  const size_t written = seed % 16 == 0 ? 0 : write_mutation(bytes, bytes, data, room, seed);
  return written > 0 ? written : LLVMFuzzerMutate(data, size, room);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t* data, size_t size, const uint8_t* other, size_t other_size,
                                 uint8_t* out, size_t room, unsigned seed) {
  return write_mutation(as_text(data, size), as_text(other, other_size), out, room, seed);
}
}
// NOLINTEND(readability-identifier-naming)
