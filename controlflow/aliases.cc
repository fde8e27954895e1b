#include "controlflow/aliases.h"

#include <deque>
#include <unordered_map>

#include "controlflow/constructs.h"
#include "controlflow/faults.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

class SharedMemory {
 public:
  void join(std::string_view source, std::string_view alias) {
    if (!views_.contains(source)) views_[source] = {&memories_.emplace_back(), 0};
    views_[alias] = View(views_[source]);
  }

  void write(std::string_view blob) {
    const auto found = views_.find(blob);
    if (found == views_.end()) return;
    found->second.writes_seen = ++found->second.memory->writes;
    found->second.memory->last_written = blob;
  }

  void read(std::string_view blob) const {
    const auto found = views_.find(blob);
    if (found == views_.end() || found->second.writes_seen == found->second.memory->writes) return;
    fail(
        "it reads {} after {} was written. An Alias joins the two, so Caffe2 would read the new values, and Backflow "
        "the old. Use Copy for the old ones, or one name for the new.",
        quote(blob), quote(found->second.memory->last_written));
  }

 private:
  struct Memory {
    int64_t writes = 0;
    std::string_view last_written;
  };
  struct View {
    Memory* memory;
    int64_t writes_seen;
  };

  std::deque<Memory> memories_;
  std::unordered_map<std::string_view, View> views_;
};

}  // namespace

void check_aliases(const Net& net) {
  SharedMemory shared;
  for (const Operator& op : net.operators) {
    if (!op.domain.empty() || construct_of(op) != Construct::kNone || op.type == "Free") continue;
    at_operator(op, [&] {
      for (const std::string& input : op.inputs) shared.read(input);
    });
    if (op.type == "Alias" || op.type == "AliasWithName") {
      shared.join(op.inputs[0], op.outputs[0]);
    } else {
      for (const std::string& output : op.outputs) shared.write(output);
    }
  }
}

}  // namespace backflow
