#include <backflow/net.h>

#include "runtime/subnet_blobs.h"

namespace backflow {
namespace {

Argument subnet_argument(const char* name, const Net::Body& body) {
  Net subnet;
  if (body) body(subnet);
  return {name, std::move(subnet)};
}

Operator& list_outputs(Operator& op) {
  op.outputs = subnet_outputs(op);
  return op;
}

}  // namespace

Argument::Argument() = default;
Argument::Argument(std::string key, Value content) : name(std::move(key)), value(std::move(content)) {}
Argument::Argument(std::string key, const char* text) : name(std::move(key)), value(std::string(text)) {}
Argument::Argument(std::string key, std::initializer_list<int64_t> numbers)
    : name(std::move(key)), value(std::vector<int64_t>(numbers)) {}
Argument::Argument(std::string key, Net subnet) : name(std::move(key)) {
  value.emplace<std::vector<Net>>().push_back(std::move(subnet));
}
Argument::Argument(const Argument& other) = default;
Argument::Argument(Argument&& other) noexcept = default;
Argument& Argument::operator=(const Argument& other) = default;
Argument& Argument::operator=(Argument&& other) noexcept = default;
Argument::~Argument() = default;

const Net* Argument::net() const {
  const auto* nets = std::get_if<std::vector<Net>>(&value);
  return nets == nullptr || nets->empty() ? nullptr : &nets->front();
}

Net* Argument::net() { return const_cast<Net*>(std::as_const(*this).net()); }

std::optional<double> Argument::unrounded() const {
  const auto* rounded = std::get_if<float>(&value);
  const bool holds = rounded != nullptr && rounded_from && static_cast<float>(*rounded_from) == *rounded;
  return holds ? rounded_from : std::nullopt;
}

const Net* Operator::subnet(std::string_view argument) const {
  for (const Argument& candidate : arguments) {
    if (candidate.name == argument) return candidate.net();
  }
  return nullptr;
}

Net* Operator::subnet(std::string_view argument) { return const_cast<Net*>(std::as_const(*this).subnet(argument)); }

Operator& Net::add(std::string type, std::vector<std::string> reads, std::vector<std::string> writes,
                   Arguments arguments) {
  return operators.emplace_back(Operator{.type = std::move(type),
                                         .inputs = std::move(reads),
                                         .outputs = std::move(writes),
                                         .arguments = std::move(arguments)});
}

Operator& Net::add_if(const std::string& condition, const Body& then_body, const Body& else_body) {
  Arguments subnets;
  subnets.push_back(subnet_argument("then_net", then_body));
  if (else_body) subnets.push_back(subnet_argument("else_net", else_body));
  return list_outputs(add("If", {condition}, {}, std::move(subnets)));
}

Operator& Net::add_while(const std::string& condition, const Body& loop_body) {
  return add_while(condition, {}, loop_body);
}

Operator& Net::add_while(const std::string& condition, const Body& condition_body, const Body& loop_body) {
  Arguments subnets;
  if (condition_body) subnets.push_back(subnet_argument("cond_net", condition_body));
  subnets.push_back(subnet_argument("loop_net", loop_body));
  return list_outputs(add("While", {condition}, {}, std::move(subnets)));
}

}  // namespace backflow
