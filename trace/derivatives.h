// Backward passes that run apart from their forward pass, whether as programs or as parts of another trace.
#pragma once

#include "trace/tracer.h"

namespace backflow::detail {

/// What is differentiated, and by what.
struct Selection {
  /// The first `result_count` leaves that are floats, by those of the first `argument_count` that need a gradient.
  Selection(const Flat& result, size_t result_count, const Flat& given, size_t argument_count);

  std::vector<size_t> results;
  std::vector<size_t> arguments;
  std::vector<Capture> parameters;
};

/// A net's forward pass, and its backward passes up to some order.
struct Derivatives {
  /// The net's inputs and outputs stand for the leaves of the arguments and of the result. Each order after the first
  /// differentiates the arguments' gradients. Orders that can only be zero are left out.
  Derivatives(Net net, const Selection& selection, int order_count);

  struct Order {
    std::vector<std::string> seeds;
    std::vector<std::string> gradients;  ///< Of the selected arguments, and then of the parameters.
    Net net;                             ///< All that follows the forward pass, earlier orders included.
  };

  Net forward;
  std::vector<Order> orders;
};

/// Runs one of the orders, on its seeds and those of the orders before it, and gives its gradients.
using RunOrder = std::function<Arrays(const std::vector<Arrays>& seeds)>;

/// Takes the seeds of up to `order_count` orders, of which `run` can do `built_count`; the rest are zero.
FlatPullback make_pullback(Flat arguments, Flat result, Selection selection, int order_count, size_t built_count,
                           RunOrder run);

bool is_inference_only(const Flat& arguments);

/// Appends the forward pass to this thread's trace. Each call of the pullback appends a backward pass.
FlatVjp vjp_in_trace(const FlatFunction& f, const Flat& arguments, int order_count);

}  // namespace backflow::detail
