// What a net's results and conditions depend on.
#pragma once

#include <backflow/gradient.h>
#include <backflow/net.h>
#include <backflow/workspace.h>

#include <string>
#include <vector>

namespace backflow {

/// Throws unless each of the blobs of some data is read by the net, or is the seed of a loss.
void require_read(const Net& net, const std::vector<std::string>& blobs, const std::vector<Loss>& losses);

/// The blobs that must be there before the net can compute `fetch`.
std::vector<std::string> needed_inputs(Net net, const std::vector<std::string>& fetch);

/// Names the first If or While that `fetch` needs and whose condition depends on the elements of a tensor in `batch`,
/// or gives nothing. The other inputs come from the workspace.
std::string first_condition_on(const TensorMap& batch, Net net, const Workspace& workspace,
                               const std::vector<std::string>& fetch);

/// Whether the blob passes through one of the weights on its way to `losses`, as a feature does and a target does not.
bool is_feature(const std::string& blob, Net net, const std::vector<std::string>& weights,
                const std::vector<std::string>& losses);

}  // namespace backflow
