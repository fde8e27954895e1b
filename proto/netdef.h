// Between a Net and the two formats of a NetDef. `source` names the file in messages, and may be empty.
#pragma once

#include <backflow/net.h>

#include <string>
#include <string_view>

#include "runtime/byte_source.h"

namespace backflow::proto {

Net read_text_netdef(std::string_view text, const std::string& source);
Net read_binary_netdef(const ByteSource& bytes, const std::string& source);

std::string write_text_netdef(const Net& net);
ByteSource write_binary_netdef(const Net& net);

}  // namespace backflow::proto
