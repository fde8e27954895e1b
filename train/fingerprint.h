// What a checkpoint records about its run, so that it cannot be mistaken for another's.
#pragma once

#include <backflow/train.h>

#include "data/formats.h"

namespace backflow {

/// The CRC-32 of the texts and the tensors, with their names, types and shapes, in hexadecimal.
std::string checksum(const data::Metadata& texts, const TensorMap& tensors);

/// Goes up whenever the same C++ program comes to trace other operators. A checkpoint has nothing else to know a traced
/// model by, so it then cannot tell whether the model is the same.
inline constexpr int kRevisionOfWrittenNets = 4;

/// Short texts by name. It must come out the same in every later version.
data::Metadata fingerprint(const Net& net, const TensorMap& data, const TrainOptions& options);

/// Changes, and asks about, the blobs that a run with this fingerprint trains.
void set_trained(data::Metadata& run, const std::vector<std::string>& names);
bool trains(const data::Metadata& run, const std::vector<std::string>& names);

/// Throws if the run that was `saved` cannot go on as the `current` one. Returns what else differs, in words.
std::vector<std::string> compare_runs(const data::Metadata& saved, const data::Metadata& current);

}  // namespace backflow
