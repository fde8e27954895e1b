// Whole jobs, from files to files: what the commands of `backflow` do.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <backflow/model.h>
#include <backflow/onnx.h>
#include <backflow/outline.h>
#include <backflow/table.h>
#include <backflow/train.h>

namespace backflow {

namespace detail {
struct Job;
}

/// A net in a workspace with its weights. It also knows how those weights expect a table's columns, and saves that with
/// them. Options and members are named after the flags and commands of docs/cli.md, and mean the same.
class LoadedModel {
 public:
  /// A file that holds one array, or a table.
  struct Feed {
    std::string blob;
    std::string path;
    std::string columns;  ///< Of a table, as for fit_encoding(). By default those that the weights know, or else all.
  };

  struct Options {
    std::string init;                   ///< A file of weights, or a net that is run once to make them.
    std::vector<std::string> archives;  ///< Files of named arrays, all of which are fed.
    std::vector<Feed> inputs;           ///< Fed after those, whole.
    std::string encoding;               ///< Of the text of tables, as for load_table().
    /// Attached as by with_criterion(), unless `training` has no losses. Then these three only guide predict().
    std::optional<Criterion> criterion;
    std::string output;
    std::string target;
    std::vector<std::string> freeze;  ///< As for choose_parameters(), which also reads `training.wrt`.
    std::vector<std::string> untie;   ///< As for untie().
    std::vector<std::string> map;     ///< As for map_rows(). Not for train(), evaluate() or predict().
    /// run() then also gives `tangent/NAME` for each fetch that is a float.
    std::vector<TangentOptions::Direction> tangents;
    bool recompute = false;  ///< As with_recomputation().
    /// Every job takes from here what applies to it: the losses, the seed, the batch, where warnings go, and so on.
    TrainOptions training;
  };

  /// With several `training.peers`, all must construct their model, and all must call train().
  LoadedModel(const std::string& path, Options options);
  LoadedModel(Net net, Options options);
  LoadedModel(LoadedModel&& other) noexcept;
  LoadedModel& operator=(LoadedModel&& other) noexcept;
  ~LoadedModel();

  /// With the criterion, if one is attached.
  Net& net();
  Workspace& workspace();
  /// The initializers, what `init` made and what train() has updated, with their present values.
  TensorMap parameters() const;
  /// The blobs that train() updates, and that run() and check() differentiate by. Throws if there are none.
  std::vector<std::string> trained() const;
  NetOutline outline() const;
  /// For export_onnx(): the parameters, with how they expect columns, and the fed blobs as examples.
  ExportOptions export_options() const;

  struct Transformed {
    Net net;
    std::vector<std::string> fetch;  ///< Empty for the net's outputs.
    std::vector<Loss> losses;        ///< With the seeds that `net` has for them.
    std::vector<Gradient> tangents;  ///< The blobs that have one, and where. These are the last of any `fetch`.
  };
  /// The net after `map`, `tangents` and `recompute`, to differentiate, save or export. It uses the model up.
  Transformed transformed(const std::vector<std::string>& fetch = {}) &&;

  struct RunOptions {
    std::vector<std::string> fetch;  ///< By default, those of the net's outputs that the run writes.
    bool gradients = false;          ///< Also gives that of the losses by each trained() blob, as `grad/NAME`.
    int64_t repeat = 1;
    bool reference = false;  ///< Uses the reference interpreter.
  };
  /// Runs the net on the fed blobs.
  TensorMap run(const RunOptions& options);
  /// The members that end in `_once` use the model up, and so need less memory: nothing else holds the weights.
  TensorMap run_once(const RunOptions& options) &&;
  /// Writes the results to an `.npz` or `.safetensors` file, with the float16 and bfloat16 that the model has for them.
  void run_once(const RunOptions& options, const std::string& path) &&;
  /// Throws at a While that cannot end. If there are losses, it then does check_gradients() at the fed blobs.
  GradientCheck check(int order = 1, std::string* forward_refusal = nullptr) const;

  struct DataOptions {
    std::vector<Feed> data;
    std::vector<Feed> test;
    double holdout = 0;  ///< In place of `test`: the share of the rows to keep out of training.
    bool standardize = false;
    Missing missing = Missing::kRefuse;
  };
  struct Data {
    TensorMap rows;
    TensorMap test;
  };
  /// Reads each file once, in the types that the net takes. Statistics come from the training rows alone.
  Data read_data(const DataOptions& options);
  /// As backflow::train(), with a new optimiser. It tries `data.test` after the first step, so that a fault shows
  /// early. Afterwards the initializers of net() have the trained values.
  Progress train(const Data& data);
  Metrics evaluate(const TensorMap& rows) const;
  Metrics evaluate_once(const TensorMap& rows) &&;
  /// Writes the fetches for each row, and a classifier's classes, to a `.csv`, `.tsv` or `.npz` file. A table starts
  /// with the columns that `keep` lists.
  void predict(const std::vector<Feed>& data, const std::string& path, const std::vector<std::string>& fetch = {},
               const std::vector<std::string>& keep = {});
  void predict_once(const std::vector<Feed>& data, const std::string& path, const std::vector<std::string>& fetch = {},
                    const std::vector<std::string>& keep = {}) &&;

  /// Writes the parameters as `.safetensors` or `.npz`, or as an init net in `.pbtxt` or `.pb`. An `.onnx` file is the
  /// model without its criterion: a copy of its own ONNX file with the new weights, which `for_inference` puts in
  /// evaluation mode, or else an export in that mode. Weights that came in 16 bits go back to them, but in an init net.
  void save(const std::string& path, bool for_inference = false) const;
  /// Before train() and after read_data(): throws now if save() would afterwards.
  void check_save(const std::string& path, bool for_inference = false) const;

  struct Timing {
    double step_seconds = 0;           ///< The mean. The first step also plans, and counts only if it is the only one.
    std::vector<double> first_losses;  ///< Of up to three steps.
    std::optional<double> last_loss;
  };
  /// Times steps of training on the fed blobs or, without losses, forward passes. It uses the model up, so that nothing
  /// holds a second copy of the weights.
  Timing bench(int64_t steps, const std::vector<std::string>& fetch = {}) &&;

 private:
  std::unique_ptr<detail::Job> job_;
};

}  // namespace backflow
