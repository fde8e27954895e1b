// The only file that includes CLI11, which is slow to compile.
#include "cli/parser.h"

#include <backflow/version.h>

#include <CLI/CLI.hpp>
#include <utility>

#include "runtime/fail.h"

namespace backflow::cli {
namespace {

void declare(CLI::App& app, const Option& option) {
  if (option.kind == Option::Kind::kToggle) {
    app.add_flag_callback(option.name, [&option] { option.read({}); }, option.help);
    return;
  }
  const auto read_all = [&option](const CLI::results_t& words) {
    for (const std::string& word : words) {
      try {
        option.read(word);
      } catch (const UsageError& wanted) {
        throw UsageError(fmt::format("{} takes {}, not {}", option.name, wanted.what(), quote(word)));
      }
    }
    return true;
  };
  CLI::Option& added = *app.add_option(option.name, CLI::callback_t(read_all), option.help);
  added.type_name(option.value)->required(option.is_required);
  if (option.kind == Option::Kind::kRepeated) added.take_all();
}

// CLI11 would complain first of what the misspelt word left missing.
void refuse_unknown_word(const CLI::App& app) {
  const std::vector<std::string> unknown = app.remaining(true);
  if (unknown.empty()) return;
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  std::vector<std::string> known;
  if (chosen.empty()) {
    for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
  } else {
    for (const CLI::Option* option : std::as_const(*chosen[0]).get_options()) known.push_back(option->get_name());
  }
  throw UsageError(fmt::format("{} {}.{}",
                               chosen.empty() ? "there is no command" : chosen[0]->get_name() + " does not take",
                               quote(unknown[0]), did_you_mean(unknown[0], known)));
}

}  // namespace

Option& Syntax::once(std::string flag, std::string value, std::string help, Reader read) {
  options.push_back({Option::Kind::kOnce, std::move(flag), std::move(value), std::move(help), std::move(read)});
  return options.back();
}

Option& Syntax::repeated(std::string flag, const std::string& value, std::string help, Reader read) {
  Option& option = once(std::move(flag), value + "...", std::move(help), std::move(read));
  option.kind = Option::Kind::kRepeated;
  return option;
}

void Syntax::toggle(std::string flag, std::string help, bool& target) {
  once(std::move(flag), {}, std::move(help), [&target](const std::string&) { target = true; }).kind =
      Option::Kind::kToggle;
}

std::optional<size_t> parse(int argc, const char* const* argv, std::span<const Syntax> commands) {
  CLI::App app("Backflow differentiates and trains nets with branches and loops, on the CPU.", "backflow");
  app.set_version_flag("--version", fmt::format("backflow {}.{}.{}", BACKFLOW_VERSION_MAJOR, BACKFLOW_VERSION_MINOR,
                                                BACKFLOW_VERSION_PATCH));
  app.require_subcommand(0, 1);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  std::optional<size_t> chosen;
  std::string names;
  for (size_t i = 0; i < commands.size(); ++i) {
    CLI::App& command = *app.add_subcommand(commands[i].name, commands[i].summary);
    command.callback([&chosen, i] { chosen = i; });
    for (const Option& option : commands[i].options) declare(command, option);
    names += (i == 0 ? "" : i + 1 == commands.size() ? " or " : ", ") + commands[i].name;
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse_unknown_word(app);
    throw UsageError(error.what());
  }
  if (!chosen) throw UsageError("a command is needed: " + names);
  for (const std::function<void()>& settle : commands[*chosen].afterwards) settle();
  return chosen;
}

}  // namespace backflow::cli
