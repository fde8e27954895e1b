// The reports of --json.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace backflow::cli {

/// Its members keep their order. A number that is not finite is written as null.
using Json = nlohmann::ordered_json;

/// A blob's name as JSON can hold it: one that is not UTF-8 is taken for Latin-1.
std::string json_name(const std::string& name);

void print_report(const Json& report);

}  // namespace backflow::cli
