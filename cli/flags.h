// The command line, parsed, and the flags that several commands share.
#pragma once

#include <backflow/model.h>
#include <backflow/table.h>
#include <backflow/train.h>

#include <string>
#include <vector>

#include "cli/readers.h"

namespace backflow::cli {

/// BLOB=FILE[:COLUMNS]
struct Feed {
  std::string blob;
  std::string file;
};

struct Flags {
  std::string model;
  std::string operator_type;
  std::string init;
  std::vector<std::string> archives;  ///< --inputs
  std::vector<Feed> inputs;           ///< --input
  std::vector<Feed> data;
  std::vector<Feed> test;
  double holdout = 0;
  bool standardize = false;
  Missing missing = Missing::kRefuse;
  std::optional<Criterion> criterion;
  std::string output;
  std::string target;
  std::vector<std::string> freeze;
  std::vector<std::string> untie;
  bool for_inference = false;
  std::vector<std::string> keep;
  std::vector<std::string> fetch;
  std::string out;
  bool json = false;
  bool reference = false;
  bool markdown = false;
  bool frozen = false;
  int opset = 0;
  int order = 1;
  int64_t repeat = 1;
  int64_t steps = 100;
  TrainOptions training{.losses = {}};  ///< Every command takes its losses, wrt, seed and threads from here.
};

Reader feeds(std::vector<Feed>& target);

/// The model, its parameters and its inputs.
void declare_weights(Syntax& syntax, Flags& flags);
void declare_criterion(Syntax& syntax, Flags& flags);
/// Both, and what to differentiate. A --criterion sets the loss and adds its metric.
void declare_model(Syntax& syntax, Flags& flags);
void declare_fetch(Syntax& syntax, Flags& flags);
/// For a command whose --out may be an exported model.
void declare_export_form(Syntax& syntax, Flags& flags);
void declare_json(Syntax& syntax, Flags& flags);
void declare_per_example(Syntax& syntax, Flags& flags);
void declare_optimizer(Syntax& syntax, Flags& flags);

}  // namespace backflow::cli
