// Disambiguation for backward passes that people write by name:
//
//   g = A();  If { g = B() }    =>    g_autosplit_0 = A();  g_autosplit_1 = Absent();  If { g_autosplit_1 = B() }
//                                     g = Sum(g_autosplit_0, g_autosplit_1)
#include <backflow/gradient.h>

#include <algorithm>
#include <map>

#include "controlflow/constructs.h"
#include "gradient/naming.h"
#include "ops/registry.h"
#include "runtime/fail.h"
#include "runtime/name_table.h"
#include "runtime/subnet_blobs.h"
#include "runtime/walk.h"

namespace backflow {
namespace {

bool has(const std::vector<std::string>& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// Follows one blob through an operator in the order of execution.
class Renamer {
 public:
  // Where the value is by now: under the old name, under the new one, or either, depending on the path.
  enum Place : uint8_t { kOld = 1, kNew = 2, kEither = kOld | kNew };

  Renamer(std::string from, std::string to) : from_(std::move(from)), to_(std::move(to)) {}

  // Whether a reader could need either name.
  bool is_ambiguous() const { return is_ambiguous_; }
  // Whether a writer that had the new name all along could replace the value.
  bool is_overwritten() const { return is_overwritten_; }

  Place rename(Operator& op, Place place) {
    if (!shares_workspace(op)) {
      const bool is_do = construct_of(op) == Construct::kDo;
      // A Do binds an input and an output of one name to a single inner name.
      if (is_do && has(op.inputs, from_) && has(op.outputs, from_) && place == kOld) place = kEither;
      for (std::string& input : op.inputs) read(input, place);
      is_overwritten_ |= has(op.outputs, to_) && (place != kOld || has(op.outputs, from_));
      return write(op.outputs) ? kNew : place;
    }
    check_construct(op, construct_of(op));
    for (size_t i = 1; i < op.inputs.size(); ++i) {
      if (op.inputs[i] == from_ && place != kOld) op.inputs[i] = to_;
    }
    write(op.outputs);
    if (construct_of(op) == Construct::kIf) {
      read(op.inputs[0], place);
      const Place after_then = rename(op.subnet("then_net"), place);
      return static_cast<Place>(after_then | rename(op.subnet("else_net"), place));
    }
    // Later trips see what earlier ones wrote.
    if (place == kOld && subnets_write(op, from_)) place = kEither;
    place = rename(op.subnet("cond_net"), place);
    read(op.inputs[0], place);
    rename(op.subnet("loop_net"), place);
    return place;
  }

 private:
  Place rename(Net* net, Place place) {
    if (net == nullptr) return place;
    for (Operator& op : net->operators) place = rename(op, place);
    if (place != kOld) write(net->outputs);
    return place;
  }

  void read(std::string& name, Place place) {
    if (name != from_ || place == kOld) return;
    name = to_;
    is_ambiguous_ |= place == kEither;
  }

  bool write(std::vector<std::string>& names) const {
    const bool found = has(names, from_);
    std::replace(names.begin(), names.end(), from_, to_);
    return found;
  }

  const std::string from_;
  const std::string to_;
  bool is_ambiguous_ = false;
  bool is_overwritten_ = false;
};

// Whether the operator may read the blob once a subnet has begun to run.
bool reads_meanwhile(const Operator& op, const std::string& name) {
  const Construct construct = construct_of(op);
  if (construct == Construct::kDo) return has(op.inputs, name);
  if (construct == Construct::kWhile && op.inputs[0] == name) return true;
  return subnets_read(op, name);
}

class Disambiguator {
 public:
  Disambiguator(const Net& net, const std::vector<std::string>& gradients) {
    for_each_blob(net, [&](const std::string& name) { taken_.intern(name); });
    for (const std::string& name : gradients) next_part_[name] = 0;
  }

  // How an operator or a net treats a gradient.
  struct Use {
    bool reads = false;  // a value from before
    bool reads_any = false;
    int writes = 0;  // more than 1 for an operator that lists it more than once
    bool always_writes = false;
    bool accumulates = false;  // a loop that adds to it, and so needs it absent at first
  };
  using Uses = std::map<std::string, Use>;

  Uses disambiguate(Net* net) {
    Uses uses;
    if (net == nullptr) return uses;
    // For each gradient, the writers that nothing has read yet.
    std::map<std::string, std::vector<std::pair<size_t, Use>>> unread;
    std::vector<std::vector<Operator>> before(net->operators.size() + 1);
    const auto settle = [&](const std::string& name) {
      const auto writers = std::exchange(unread[name], {});
      if (writers.size() == 1 && writers[0].second.accumulates) before[writers[0].first].push_back(absent(name));
      if (writers.size() < 2) return;
      std::vector<std::string> parts;
      for (const auto& [index, use] : writers) {
        Operator& op = net->operators[index];
        const std::string& part = parts.emplace_back(next_part(name));
        if (construct_of(op) == Construct::kNone) {
          *std::find(op.outputs.begin(), op.outputs.end(), name) = part;
          continue;
        }
        // An update in place goes on from the gradient so far; a branch that writes nothing contributes nothing.
        if (use.reads) {
          before[index].push_back({.type = "Copy", .inputs = {name}, .outputs = {part}, .is_gradient = true});
        } else if (!use.always_writes) {
          before[index].push_back(absent(part));
        }
        Renamer(name, part).rename(op, Renamer::kNew);
      }
      auto& place = before[writers.back().first + 1];
      place.insert(place.begin(), sum(std::move(parts), name));
    };
    for (size_t index = 0; index < net->operators.size(); ++index) {
      for (const auto& [name, use] : uses_of(net->operators[index])) {
        Use& total = uses[name];
        total.reads |= use.reads && !total.always_writes;
        total.reads_any |= use.reads_any;
        if (use.writes > 0) total.writes = 1;
        total.always_writes |= use.always_writes || use.accumulates;
        if (use.reads) settle(name);
        unread[name].insert(unread[name].end(), use.writes, {index, use});
      }
    }
    for (const auto& entry : uses) settle(entry.first);

    std::vector<Operator> merged;
    for (size_t index = 0; index < before.size(); ++index) {
      std::move(before[index].begin(), before[index].end(), std::back_inserter(merged));
      if (index < net->operators.size()) merged.push_back(std::move(net->operators[index]));
    }
    net->operators = std::move(merged);
    return uses;
  }

 private:
  static Operator absent(const std::string& name) {
    return {.type = "Absent", .outputs = {name}, .domain = std::string(kPrimitiveDomain), .is_gradient = true};
  }

  static Operator sum(std::vector<std::string> parts, const std::string& name) {
    return {.type = "Sum", .inputs = std::move(parts), .outputs = {name}, .is_gradient = true};
  }

  std::string next_part(const std::string& name) {
    return std::string(taken_.fresh(autosplit_name(name, next_part_[name]++)));
  }

  // Has a subnet of a loop add to a gradient, where it would overwrite what earlier trips gave.
  void accumulate(Net* net, const std::string& name, const Use& use) {
    if (use.writes == 0) return;
    const std::string part = next_part(name);
    for (Operator& op : net->operators) Renamer(name, part).rename(op, Renamer::kNew);
    if (!use.always_writes) net->operators.insert(net->operators.begin(), absent(part));
    net->operators.push_back(sum({name, part}, name));
  }

  Uses uses_of(Operator& op) {
    Uses uses;
    const Construct construct = construct_of(op);
    if (!shares_workspace(op)) {
      for (const std::string& name : op.inputs) {
        if (next_part_.contains(name)) uses[name].reads = uses[name].reads_any = true;
      }
      for (const std::string& name : op.outputs) {
        if (!next_part_.contains(name)) continue;
        uses[name].writes = construct == Construct::kNone ? uses[name].writes + 1 : 1;
        uses[name].always_writes = true;
      }
      return uses;
    }
    check_construct(op, construct);
    const auto subnets = subnets_of(op, construct);
    Net* const first_net = const_cast<Net*>(subnets[0]);
    Net* const second_net = const_cast<Net*>(subnets[1]);
    uses = disambiguate(first_net);
    Uses second = disambiguate(second_net);
    for (const auto& entry : second) uses.try_emplace(entry.first);
    for (auto& [name, use] : uses) {
      const Use other = second[name];
      if (construct == Construct::kWhile && !use.reads_any && !other.reads_any) {
        accumulate(first_net, name, use);
        accumulate(second_net, name, other);
        use = {.writes = 1, .accumulates = true};
        continue;
      }
      use.reads |= other.reads && (construct == Construct::kIf || !use.always_writes);
      use.reads_any |= other.reads_any;
      use.writes |= other.writes;
      use.always_writes &= construct == Construct::kWhile || other.always_writes;
    }
    return uses;
  }

  NameTable taken_;
  std::map<std::string, int> next_part_;
};

}  // namespace

void rename_output(Operator& op, size_t index, const std::string& name) {
  if (index >= op.outputs.size()) fail("{} has {} outputs, so none is number {}", op.type, op.outputs.size(), index);
  if (op.outputs[index] == name) return;
  Operator renamed = op;
  Renamer renamer(op.outputs[index], name);
  renamer.rename(renamed, Renamer::kOld);
  if (renamer.is_ambiguous()) {
    fail("{} cannot be renamed: inside this {} it is read both before and after it is written",
         quote(op.outputs[index]), op.type);
  }
  const bool is_read = reads_meanwhile(op, name);
  if (is_read || (construct_of(op) != Construct::kNone && renamer.is_overwritten())) {
    fail("{} cannot be renamed to {}, which this {} {} too", quote(op.outputs[index]), quote(name), op.type,
         is_read ? "reads" : "writes");
  }
  op = std::move(renamed);
}

void disambiguate(Net& net, const std::vector<std::string>& gradients) {
  check_nesting(net);
  Disambiguator(net, gradients).disambiguate(&net);
}

}  // namespace backflow
