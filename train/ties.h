// Weights that an exporter has merged or split.
#pragma once

#include <backflow/net.h>
#include <backflow/workspace.h>

namespace backflow {

/// By alias, the float initializer that an ONNX model copies to it and also uses otherwise.
std::map<std::string, std::string> aliases_of_initializers(const Net& net);

/// A warning for each way in which training these blobs would not train the model that was exported.
std::vector<std::string> doubts_about_ties(const Net& net, const std::vector<std::string>& trained);

}  // namespace backflow
