// docs/architecture.md follows a small net through every stage. This holds it to the real text of each.
#include <backflow/io.h>
#include <backflow/outline.h>

#include <cmath>

#include "exec/plan.h"
#include "gradient/builder.h"
#include "runtime/file.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

// The first fenced block after a heading.
std::string block_under(const std::string& heading) {
  const std::string page = read_file(BACKFLOW_DOCS "/architecture.md");
  const size_t section = page.find("\n### " + heading + "\n");
  if (section == std::string::npos) return "there is no heading " + heading;
  const size_t start = page.find('\n', page.find("```", section)) + 1;
  return page.substr(start, page.find("```", start) - start);
}

TEST(Architecture, ShowsEachStageAsItIs) {
  Net net = parse_net(block_under("The net"));
  const std::vector<std::string> inputs{"x", "limit"}, losses{"loss"};
  EXPECT_EQ(block_under("Lift"), to_string(Lifted(net, inputs, losses).graph));

  const GradientOptions options{.losses = {"loss"}, .wrt = {"x"}};
  GradientBuilder builder(net, options);
  EXPECT_EQ(block_under("Backward sweep"), to_string(builder.graph()));

  builder.write();
  const std::string listing = NetOutline(net).text({.fetch = {"x_grad"}});
  EXPECT_EQ(block_under("Disambiguation"), listing.substr(listing.find('\n', listing.find("\noperators") + 1) + 1));

  const PlanSource source{.net = net, .inputs = inputs, .stores = {"x_grad"}, .fetch_count = 1};
  const Type scalar = Type::tensor(DType::kFloat32, {});
  EXPECT_EQ(block_under("Plan"), to_string(Plan(source, {scalar, scalar}).graph()));

  // From 0 the loop goes to 1, e and e^e. The slope of each step is its result, and those of sin x and exp x are 1.
  const TensorMap got = compiled(net, {{"x", floats({}, {0})}, {"limit", floats({}, {10})}}, {"x_grad"});
  EXPECT_NEAR(got.at("x_grad").item<double>(), 1 * std::exp(1) * std::exp(std::exp(1)) + 1, 1e-4);
}

}  // namespace
}  // namespace backflow::test
