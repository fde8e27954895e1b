#include <cmath>

#include "tests/onnx_import/models.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

Net attention(const Text& inputs, const Text& more, int query_heads = 1) {
  const Text heads = attribute("q_num_heads", "i: " + std::to_string(query_heads)) + attribute("kv_num_heads", "i: 1");
  return load_model(graph("q k v past decay beta", node("LinearAttention", inputs, "y state", heads + more), "y state"),
                    "", 27);
}

Tensor steps(float first, float second) { return floats({1, 2, 1}, {first, second}); }

TEST(LinearAttention, FollowsItsRule) {
  const TensorMap inputs{{"q", steps(1, 2)},
                         {"k", steps(1, 2)},
                         {"v", steps(3, 4)},
                         {"past", floats({1, 1, 1, 1}, {2})},
                         {"decay", steps(0, std::log(0.5F))},
                         {"beta", steps(0.5, 0.25)}};
  // 2 + 0.5 * (3 - 2) = 2.5, which decays to 1.25; and 1.25 + 2 * 0.25 * (4 - 2 * 1.25) = 2.
  TensorMap results = compiled(attention("q k v past decay beta", ""), inputs, {"y", "state"});
  EXPECT_TRUE(is_close(results["y"], steps(2.5, 4)));
  EXPECT_TRUE(is_close(results["state"], floats({1, 1, 1, 1}, {2})));
  results =
      compiled(attention("q k v", attribute("update_rule", "s: 'linear'") + attribute("scale", "f: 2")), inputs, {"y"});
  EXPECT_TRUE(is_close(results["y"], steps(6, 44)));
  EXPECT_TRUE(fails_with([] { attention("q k v", ""); }, {"LinearAttention", "takes a decay"}));
}

TEST(LinearAttention, Differentiates) {
  const TensorMap inputs{{"q", random_tensor({2, 3, 4}, 1)},     {"k", random_tensor({2, 3, 2}, 2)},
                         {"v", random_tensor({2, 3, 3}, 3)},     {"past", random_tensor({2, 1, 2, 3}, 4)},
                         {"decay", random_tensor({2, 3, 2}, 5)}, {"beta", random_tensor({2, 3, 1}, 6)}};
  EXPECT_TRUE(gradients_hold(attention("q k v past decay beta", "", 2), inputs,
                             {.losses = {"y", "state"}, .wrt = {"q", "k", "v", "past", "decay", "beta"}}, 2));
}

}  // namespace
}  // namespace backflow::test
