// What stands behind a LoadedModel.
#pragma once

#include <backflow/loaded_model.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "jobs/sources.h"
#include "runtime/half.h"

namespace backflow {

struct detail::Job {
  /// As it was when it was read.
  struct OnnxFile {
    std::string path;
    std::filesystem::file_time_type changed;
    std::string digest;
  };

  /// The net without the criterion.
  const Net& model() const { return plain_net ? *plain_net : net; }
  std::vector<std::string> trained() const;
  /// The present values of the parameters, and of these other blobs.
  TensorMap weights_with(const std::vector<std::string>& others) const;
  /// `weights`, with the encodings that were saved with them or have been fitted since.
  TensorMap with_encodings(TensorMap weights) const;

  /// For a job that is being used up: makes `runner` the only holder of the weights that it does not change, so that
  /// its program can free one that it has packed. The others stay in the workspace alone.
  Net hand_over(Net runner, const std::vector<std::string>& trained = {});

  /// A net that is run here may leave its fetches under other names. One for a file keeps them.
  enum class Use : uint8_t { kRun, kRepeatedRun, kFile };
  /// `plain` is the net, perhaps in another mode, and `fetch` all that the job needs of it besides the losses.
  LoadedModel::Transformed transformed(Net plain, std::vector<std::string> fetch, Use use) const;
  /// Has each direction follow its blob: narrowed to the type that is declared for that, and mapped if that is.
  void fit_directions();
  /// The tangents go at the end of the fetches, and of the net's outputs.
  void add_tangents(LoadedModel::Transformed& model, Use use) const;

  /// The net's outputs, but for those that one mapped row might write and another not.
  std::vector<std::string> default_fetch() const;
  bool is_mapped(const std::string& blob) const;
  void map_over_rows(LoadedModel::Transformed& model, Use use) const;
  void refuse_map(std::string_view job) const;

  std::vector<Source> open(const std::vector<LoadedModel::Feed>& feeds) const {
    return open_feeds(feeds, options.encoding);
  }
  /// The source's elements, in the type that the model takes for its blob, whatever `asked` says of that.
  Tensor read(const Source& source, EncodingOptions asked = {});

  /// As save_tensors(), but in the 16-bit types that the model has for them.
  void save_results(const TensorMap& results, const std::string& path) const;

  void notify(const std::string& text) const;
  void warn(const std::string& text) const;
  /// For jobs that use trained weights, whose classes may have had other numbers.
  void warn_of_unsaved_classes() const;

  LoadedModel::Options options;
  Net net;                            ///< With the criterion, if any.
  std::optional<Net> plain_net;       ///< Without it, if there is one.
  std::optional<OnnxFile> onnx_file;  ///< If the model came from one, and not through a pipe.
  Workspace workspace;
  TensorMap parameters;              ///< The initializers and what `init` made, as they were or were trained.
  Halves halves;                     ///< The parameters that had 16 bits in the file that they came from.
  std::string framework;             ///< The format that the metadata of `init` names, if any.
  TensorMap fed;                     ///< By `archives` and `inputs`.
  TensorMap rows;                    ///< The latest data, which shows an export the types of the inputs.
  std::vector<std::string> updated;  ///< By train().
  Encodings known_encodings;         ///< Those that the weights were trained with.
  Encodings encodings;               ///< Those, and those of the tables read since.
  Encodings begun_with;              ///< Those of the run that is resumed.
};

}  // namespace backflow
