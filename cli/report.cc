#include "cli/report.h"

#include <fmt/format.h>

#include <cstdint>

namespace backflow::cli {

std::string json_name(const std::string& name) {
  // The two differ only where there are bytes to drop or to replace.
  const auto written = [&](Json::error_handler_t handler) { return Json(name).dump(-1, ' ', false, handler); };
  if (written(Json::error_handler_t::ignore) == written(Json::error_handler_t::replace)) return name;
  std::string escaped;
  for (const char byte : name) escaped += fmt::format("\\u{:04x}", static_cast<uint8_t>(byte));
  return Json::parse('"' + escaped + '"').get<std::string>();
}

void print_report(const Json& report) { fmt::print("{}\n", report.dump()); }

}  // namespace backflow::cli
