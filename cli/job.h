// What every command starts from.
#pragma once

#include <backflow/train.h>

#include <chrono>
#include <filesystem>

#include "cli/feeds.h"
#include "cli/flags.h"

namespace backflow::cli {

/// As it was when it was read.
struct OnnxFile {
  std::filesystem::file_time_type changed;
  std::string digest;
};

/// The model, in a workspace with its parameters and the fed blobs.
struct Job {
  /// Also checks that --out can be written, before any time is spent on work that would be lost.
  explicit Job(const Flags& flags, Encodings of_checkpoint = {});

  /// What --wrt names, or else the parameters that are trained by default, less what --freeze names.
  std::vector<std::string> wrt() const;
  /// --fetch, or else the model's outputs.
  std::vector<std::string> fetch() const;
  /// The source's elements, in the type that the model takes for its blob, whatever the options say of that.
  Tensor read(const Source& source, EncodingOptions options = {});

  const Flags& flags;
  Net net;                            ///< With the --criterion, if any.
  std::optional<Net> plain_net;       ///< Without it, if there is one.
  std::optional<OnnxFile> onnx_file;  ///< If the model came from one, and not through a pipe.
  Workspace workspace;
  TensorMap parameters;       ///< The initializers and what --init made, with their first values.
  TensorMap fed;              ///< By --inputs and --input.
  Encodings saved_encodings;  ///< With the weights.
  Encodings encodings;        ///< Those, and those of the tables read since.
  Encodings begun_with;       ///< Those of the run that is resumed.
};

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// A name for a terminal: as it is, unless it needs quotes.
std::string printable(std::string_view name);

}  // namespace backflow::cli
