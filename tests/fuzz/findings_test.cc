// What fuzzing has found, cut down.
#include <backflow/backflow.h>

#include "runtime/fail.h"
#include "runtime/text.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

TEST(Findings, ATableWithNoWideRowTakesItsFirstForTheHeader) {
  const Scratch scratch;
  const Table table = load_table(scratch.write("t.csv", "a\"b,\"2\"\"\n\"\"\nd\"b,\"2\"\"\n\"\"\nd\"\n\"\"\n\"\"\n"));
  EXPECT_EQ(table.columns(), std::vector<std::string>{"a\"b,\"2\"\""});
}

TEST(Findings, WidenPassesTheGradientOfAFloatOn) {
  const Net net = parse_net(R"(op { type: "Widen" domain: "backflow" input: ["x", "x"] output: "y" })");
  EXPECT_TRUE(gradients_hold(net, {{"x", random_tensor({3}, 1)}}, {.losses = {"y"}, .wrt = {"x"}}));
}

TEST(Findings, AConstantWithoutAValueIsRefusedInABranchThatNeverRuns) {
  const Net net = parse_net(R"(op { type: "If" input: "c" arg { name: "then_net" n {
    op { type: "Constant" domain: "backflow" output: "y" } } } })");
  EXPECT_TRUE(fails_with([&] { validate(net); }, {"Constant", "line 2", "\"value\" is missing"}));
}

TEST(Findings, ResizeCountsItsTablesAgainstTheLimitOnMemory) {
  const Net net = parse_net(R"(op { type: "Resize" domain: "backflow" input: ["x", "sizes"] output: "y" })");
  for (const auto run : {interpreted, compiled}) {
    const TensorMap inputs{{"x", random_tensor({2}, 1)}, {"sizes", ints({int64_t{1} << 39})}};
    EXPECT_TRUE(fails_with([&] { run(net, inputs, {"y"}); }, {"Resize", "cannot be resized", "memory-bytes"}));
  }
}

TEST(Findings, AMessageIsUtf8WithNothingThatDrivesATerminal) {
  EXPECT_EQ(quote("größe 高さ 😀"), "\"größe 高さ 😀\"");
  EXPECT_EQ(visible("\x1b[2J \xc2\x9b \xe4 \xef\xbf\xbf"), R"(\x1b[2J \xc2\x9b \xe4 \xef\xbf\xbf)");
  EXPECT_EQ(visible(std::string("\xe2\x80") + '\xae'), R"(\xe2\x80\xae)");  // It reverses the text after it.
  for (const char* bytes : {"\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82"}) EXPECT_FALSE(is_utf8(bytes));
}

}  // namespace
}  // namespace backflow::test
