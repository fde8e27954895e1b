#include "runtime/provenance.h"

#include <algorithm>

#include "runtime/digest.h"
#include "runtime/subnet_blobs.h"
#include "runtime/walk.h"

namespace backflow {

const detail::Provenance& provenance_of(const Net& net) {
  static const detail::Provenance none;
  return net.provenance != nullptr ? *net.provenance : none;
}

std::string given_digest(const Net& net) {
  std::string operators = digest_of(net);
  if (provenance_of(net).made == operators) return provenance_of(net).given;
  // The builder functions list the outputs of an If or a While.
  const bool has_built_lists = net.source.empty() && std::ranges::any_of(net.operators, shares_workspace);
  const bool is_plain_netdef = !any_operator(net, [](const Operator& op) { return !op.domain.empty(); });
  return is_plain_netdef && !has_built_lists ? operators : "";
}

void change_on_request(Net& net, const std::vector<std::string>& request, const std::function<void()>& change) {
  detail::Provenance next = provenance_of(net);
  next.given = given_digest(net);
  change();
  if (!next.given.empty()) next.given = digest_of(std::vector{next.given, digest_of(request)});
  next.made = digest_of(net);
  net.provenance = std::make_shared<const detail::Provenance>(std::move(next));
}

}  // namespace backflow
