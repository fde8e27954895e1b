#include "plot/drawing.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <list>
#include <memory>

#include "controlflow/constructs.h"
#include "runtime/fail.h"
#include "runtime/text.h"

extern "C" char** environ;  // Not every unistd.h has it.

namespace backflow {
namespace {

// A name as the inside of a DOT string. Graphviz reads entities in labels, and escapes such as \N.
std::string escaped(std::string_view name) {
  constexpr size_t kLongest = 200;
  std::string shown = printable(name);
  if (shown.size() > kLongest) shown.erase(kLongest).append("...");
  const bool is_valid = is_utf8(shown);
  std::string text;
  for (const char c : shown) {
    if (c == '"' || c == '\\') text += '\\';
    if (c == '&') {
      text += "&amp;";
    } else {
      text += is_valid || static_cast<uint8_t>(c) < 0x80 ? c : '?';
    }
  }
  return text;
}

class Drawing {
 public:
  Drawing(const Outline& outline, const TensorMap& parameters) : outline_(outline), parameters_(parameters) {}

  std::string draw(const Net& net) {
    const std::string boxes = draw_net(net, "");
    for (const Operator* reader : drawn_) {
      if (!outline_.sources.contains(reader)) continue;
      for (const Outline::Version& source : outline_.sources.at(reader)) draw_edge(source, ids_[reader]);
    }
    std::map<std::string, std::string> output_ids;
    for (const auto& [name, type] : outline_.output_types) output_ids[name] = draw_blob(name, type, "#d9ead3");
    if (outline_.sources.contains(nullptr)) {
      for (const Outline::Version& source : outline_.sources.at(nullptr)) draw_edge(source, output_ids[source.second]);
    }
    return "digraph {\n"
           "graph [fontname=Helvetica fontsize=11 labeljust=l newrank=true ranksep=0.25]\n"
           "node [fontname=Helvetica fontsize=11 shape=box style=\"filled,rounded\" height=0.3]\n"
           "edge [fontname=Helvetica fontsize=9 color=\"#666666\" arrowsize=0.6]\n" +
           boxes + loose_ + "}\n";
  }

 private:
  // A scope within one net.
  struct Box {
    std::string name;
    std::string contents;
    std::list<Box> inner;
  };

  std::string new_id() { return std::to_string(count_++); }

  std::string cluster(const std::string& label, std::string_view style, const std::string& contents) {
    return fmt::format("subgraph cluster_{} {{\nlabel=\"{}\" {}\n{}}}\n", new_id(), label, style, contents);
  }

  std::string close(const Box& box) {
    std::string contents = box.contents;
    for (const Box& scope : box.inner) {
      contents += cluster(escaped(scope.name), R"(style=rounded color="#999999")", close(scope));
    }
    return contents;
  }

  static Box& box_at(Box& top, std::string_view path) {
    Box* box = &top;
    for (int depth = 0; !path.empty() && depth < kDeepestScope; ++depth) {
      const std::string_view name = path.substr(0, path.find('/'));
      path.remove_prefix(std::min(name.size() + 1, path.size()));
      const auto found =
          std::find_if(box->inner.begin(), box->inner.end(), [&](const Box& b) { return b.name == name; });
      box = found != box->inner.end() ? &*found : &box->inner.emplace_back(Box{std::string(name)});
    }
    return *box;
  }

  // `around` is the scope whose box holds the net.
  std::string draw_net(const Net& net, const std::string& around) {
    Box top;
    for (const Operator& op : net.operators) {
      const bool is_within = op.scope == around || op.scope.starts_with(around + "/");
      const size_t skipped = is_within && !around.empty() ? std::min(around.size() + 1, op.scope.size()) : 0;
      box_at(top, std::string_view(op.scope).substr(skipped)).contents += draw_operator(op);
    }
    return close(top);
  }

  std::string draw_operator(const Operator& op) {
    const Construct construct = construct_of(op);
    const bool holds_nets = construct != Construct::kNone;
    drawn_.push_back(&op);
    std::string text =
        fmt::format("{} [label=\"{}\" fillcolor=\"{}\"{}]\n", ids_[&op] = new_id(), escaped(op.type),
                    op.is_gradient ? "#fbd5b5" : "#cfe2f3", holds_nets ? " shape=diamond style=filled" : "");
    if (!holds_nets) return text;
    const auto subnets = subnets_of(op, construct);
    for (size_t side = 0; side < subnets.size(); ++side) {
      if (subnets[side] == nullptr) continue;
      text += cluster(std::string(subnet_role(construct, side)), "style=dashed", draw_net(*subnets[side], op.scope));
    }
    return cluster(op.name.empty() ? "" : escaped(op.name),
                   op.is_gradient ? R"(style=bold color="#c55a11")" : R"(style=bold color="#2e75b6")", text);
  }

  static std::string name_and_type(const std::string& name, const std::string& type) {
    return escaped(name) + (type.empty() ? "" : "\\n" + type);
  }

  std::string draw_blob(const std::string& name, const std::string& type, std::string_view colour) {
    std::string id = new_id();
    loose_ += fmt::format("{} [label=\"{}\" style=filled fillcolor=\"{}\"]\n", id, name_and_type(name, type), colour);
    return id;
  }

  void draw_edge(const Outline::Version& source, const std::string& target) {
    const auto& [writer, name] = source;
    const std::string type = outline_.type_of(source);
    if (writer != nullptr) {
      loose_ += fmt::format("{} -> {} [label=\" {}\"]\n", ids_[writer], target, name_and_type(name, type));
      return;
    }
    std::string& id = input_ids_[name];
    if (id.empty()) id = draw_blob(name, type, parameters_.contains(name) ? "#eeeeee" : "#fff2cc");
    loose_ += fmt::format("{} -> {}\n", id, target);
  }

  static constexpr int kDeepestScope = 32;

  const Outline& outline_;
  const TensorMap& parameters_;
  std::vector<const Operator*> drawn_;
  std::map<const Operator*, std::string> ids_;
  std::map<std::string, std::string> input_ids_;
  std::string loose_;  // inputs, outputs and edges
  int count_ = 0;
};

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

File temporary_file(std::string_view contents) {
  File file(std::tmpfile(), std::fclose);
  if (!file || std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fseek(file.get(), 0, SEEK_SET) != 0) {
    fail("cannot write a temporary file: {}", std::strerror(errno));
  }
  return file;
}

}  // namespace

std::string to_dot(const Net& net, const Outline& outline, const TensorMap& parameters) {
  return Drawing(outline, parameters).draw(net);
}

std::string dot_to_svg(const std::string& dot) {
  const File input = temporary_file(dot);
  const File output = temporary_file("");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(input.get()), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(output.get()), STDOUT_FILENO);
  std::string program = "dot", format = "-Tsvg";
  const std::array<char*, 3> words{program.data(), format.data(), nullptr};
  pid_t child = 0;
  const int error = posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot run Graphviz's dot: {}. Install graphviz, or write a .dot file.", std::strerror(error));
  int status = 0;
  if (waitpid(child, &status, 0) != child || status != 0 || std::fseek(output.get(), 0, SEEK_SET) != 0) {
    fail("Graphviz's dot could not draw the net");
  }
  std::string svg;
  for (int c = 0; (c = std::fgetc(output.get())) != EOF;) svg += static_cast<char>(c);
  return svg;
}

}  // namespace backflow
