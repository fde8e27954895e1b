#include "plot/graphviz.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "runtime/fail.h"

extern "C" char** environ;  // Not every unistd.h has it.

namespace backflow {
namespace {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

File temporary_file(std::string_view contents) {
  File file(std::tmpfile(), std::fclose);
  if (!file || std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fseek(file.get(), 0, SEEK_SET) != 0) {
    fail("cannot write a temporary file: {}", std::strerror(errno));
  }
  return file;
}

std::string run_dot(const std::string& dot) {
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

// What follows the first `start` in what Graphviz wrote.
const char* text_after(const std::string& svg, std::string_view start) {
  const size_t place = svg.find(start);
  if (place == std::string::npos) fail("Graphviz's dot wrote no SVG");
  return svg.c_str() + place + start.size();
}

}  // namespace

// Graphviz can pack graphs itself, but then loses the boxes of a graph with `newrank`, and without that fails on some.
std::string dot_to_svg(std::span<const std::string> graphs) {
  if (graphs.size() == 1) return run_dot(graphs[0]);
  constexpr int64_t kGap = 36;
  std::string pages;
  int64_t width = 0, height = 0;  // in points
  for (const std::string& graph : graphs) {
    const std::string svg = run_dot(graph);
    pages += fmt::format(R"(<svg x="{}pt" {})", width, text_after(svg, "<svg "));
    width += std::strtoll(text_after(svg, " width=\""), nullptr, 10) + kGap;
    height = std::max<int64_t>(height, std::strtoll(text_after(svg, " height=\""), nullptr, 10));
  }
  return fmt::format("<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{}pt\" height=\"{}pt\">\n{}</svg>\n", width,
                     height, pages);
}

}  // namespace backflow
