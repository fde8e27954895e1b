#include "cli/outputs.h"

#include <filesystem>

#include "runtime/fail.h"
#include "runtime/file.h"

namespace backflow::cli {
namespace {

struct ReadFile {
  std::string_view role;
  std::string path;
  bool out_is_of_its_kind = false;
};

std::vector<ReadFile> files_read(std::string_view command, const Flags& flags) {
  const bool trains = command == "train", runs = command == "run";
  const bool writes_model = command == "grad" || command == "export" || (trains && file_ending(flags.out) == ".onnx");
  std::vector<ReadFile> files{{"the model", flags.model, writes_model},
                              {"--init", flags.init, trains || (runs && !flags.fetch.empty())}};
  for (const std::string& archive : flags.archives) files.push_back({"--inputs", archive, runs});
  for (const Feed& feed : flags.inputs) files.push_back({"--input", feed.path});
  for (const Feed& feed : flags.data) files.push_back({"--data", feed.path});
  for (const Feed& feed : flags.test) files.push_back({"--test", feed.path});
  return files;
}

}  // namespace

void refuse_replacing_inputs(std::string_view command, const Flags& flags) {
  const std::vector<ReadFile> inputs = files_read(command, flags);
  const auto check = [&](std::string_view flag, const std::string& path) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(path, ignored)) return;
    for (const ReadFile& input : inputs) {
      if ((flag == "--out" && input.out_is_of_its_kind) || !std::filesystem::equivalent(path, input.path, ignored))
        continue;
      fail("{} {} would replace {}, which is read as {}. Choose another name.", flag, path, input.path, input.role);
    }
  };
  check("--out", flags.out);
  check("--trace", flags.trace);
  for (const std::string& log : flags.training.logs) check("--log", log);
}

}  // namespace backflow::cli
