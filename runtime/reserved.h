// The blobs that Backflow names itself. Those that are stored, in checkpoints and with weights, keep their names for
// ever.
#pragma once

#include <string>
#include <string_view>

namespace backflow {

inline bool is_reserved(std::string_view blob) { return blob.starts_with("backflow/"); }

/// Stored. Every random operator reads and then overwrites it, as if it were a last input and output.
inline constexpr std::string_view kRandomState = "backflow/random";
/// Stored. The uint8 tensor of JSON in which the encodings of a table's columns travel with weights. In an ONNX file it
/// is the model's metadata of this key, so that the graph stays as it is.
inline constexpr std::string_view kEncodingsBlob = "backflow/encodings";

namespace reserved {

// Stored: the state of a run.
inline constexpr const char* kOptimizerState = "backflow/optimizer/";  // then ROLE/WEIGHT
inline constexpr const char* kStepsDone = "backflow/progress/step";
inline constexpr const char* kSecondsSpent = "backflow/progress/seconds";
inline constexpr const char* kEpochSums = "backflow/progress/epoch_sums";
inline constexpr const char* kStretchSums = "backflow/progress/stretch_sums";
inline constexpr const char* kLogEntries = "backflow/progress/log";
inline constexpr const char* kIgnoredRows = "backflow/progress/ignored";
inline constexpr const char* kTestEntries = "backflow/progress/test_log";

// Inside a training step. Those that end in a slash go on with a weight's name, or a loss's number.
inline constexpr const char* kRate = "backflow/step/rate";
inline constexpr const char* kCheckedLoss = "backflow/step/loss/";
inline constexpr const char* kScaledSeed = "backflow/step/seed/";
inline constexpr const char* kMinusShare = "backflow/step/minus_share";
inline constexpr const char* kInverseShare = "backflow/step/inverse_share";
inline constexpr const char* kGradientSum = "backflow/step/gradient/";
inline constexpr const char* kAnyPresent = "backflow/step/is_present/";

// In nets that Backflow extends or writes.
inline constexpr const char* kIsPresent = "backflow/is_present/";
inline constexpr const char* kGradient = "backflow/gradient/";
inline constexpr const char* kNextStatistic = "backflow/next/";
inline constexpr const char* kOptionalOutput = "backflow/optional/";
inline constexpr const char* kLogits = "backflow/logits";
inline constexpr const char* kLabelWeight = "backflow/labels/weight";
inline constexpr const char* kTimesLabelWeight = "backflow/labels/times_weight/";
inline constexpr const char* kSumOverLabels = "backflow/labels/sum";
inline constexpr const char* kRowKeys = "backflow/rows/keys";
inline constexpr const char* kOfRows = "backflow/rows/of/";
inline constexpr const char* kFillScratch = "backflow/fill";

}  // namespace reserved
}  // namespace backflow
