// Reading takes each field that a Net models out of its message. What remains is the `opaque` part, and writing
// starts from it. A field that is present with its default value remains too, so its presence is not lost.
#include "proto/netdef.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>

#include "proto/formats.h"
#include "proto/large_fields.h"
#include "proto/netdef.pb.h"
#include "runtime/bounds.h"
#include "runtime/fail.h"
#include "runtime/provenance.h"
#include "runtime/walk.h"

namespace backflow::proto {
namespace {

namespace pb = google::protobuf;
using netdef::NetDef;
using netdef::OperatorDef;
using netdef::TensorProto;
using ArgumentDef = netdef::Argument;

// Of Backflow's own fields and operators. Version 2 added Call, and version 3 Map and more arguments of Call and While.
constexpr int64_t kFormatVersion = 3;
// Larger tensors of Backflow's own are written as bytes, which in text is many times quicker than digits.
constexpr int64_t kMostListedElements = 256;

struct ElementType {
  DType dtype;
  TensorProto::DataType code;
  DType stored_as;  // Which of the four lists holds the elements.
};

constexpr ElementType kElementTypes[] = {
    {DType::kFloat32, TensorProto::FLOAT, DType::kFloat32}, {DType::kFloat64, TensorProto::DOUBLE, DType::kFloat64},
    {DType::kInt8, TensorProto::INT8, DType::kInt32},       {DType::kInt16, TensorProto::INT16, DType::kInt32},
    {DType::kInt32, TensorProto::INT32, DType::kInt32},     {DType::kInt64, TensorProto::INT64, DType::kInt64},
    {DType::kUint8, TensorProto::UINT8, DType::kInt32},     {DType::kUint16, TensorProto::UINT16, DType::kInt32},
    {DType::kUint32, TensorProto::UINT32, DType::kInt64},   {DType::kUint64, TensorProto::UINT64, DType::kInt64},
    {DType::kBool, TensorProto::BOOL, DType::kInt32},
};

// Calls `function` with the list of `def` that holds elements of that type.
template <class Function>
auto with_list(TensorProto& def, DType stored_as, const Function& function) {
  if (stored_as == DType::kFloat32) return function(*def.mutable_float_data());
  if (stored_as == DType::kFloat64) return function(*def.mutable_double_data());
  if (stored_as == DType::kInt32) return function(*def.mutable_int32_data());
  return function(*def.mutable_int64_data());
}

void check_nesting(const NetDef& def, int depth) {
  check_depth(depth);
  const auto check_arguments = [&](const pb::RepeatedPtrField<ArgumentDef>& arguments) {
    for (const ArgumentDef& argument : arguments) {
      if (argument.has_n()) check_nesting(argument.n(), depth + 1);
      for (const NetDef& subnet : argument.nets()) check_nesting(subnet, depth + 1);
    }
  };
  check_arguments(def.arg());
  for (const OperatorDef& op : def.op()) check_arguments(op.arg());
}

template <class T>
std::vector<T> take(pb::RepeatedField<T>& list) {
  std::vector<T> values(list.begin(), list.end());
  list.Clear();
  return values;
}

std::vector<std::string> take(pb::RepeatedPtrField<std::string>& list) {
  std::vector<std::string> values(std::make_move_iterator(list.begin()), std::make_move_iterator(list.end()));
  list.Clear();
  return values;
}

// Nothing for elements that protobuf has parsed one by one.
std::optional<ByteSource> bytes_in(const TensorProto& def, DType dtype, const LargeFields& large) {
  if (def.has_raw_data()) return large.bytes_of(def.raw_data());
  if (dtype == DType::kFloat32) return large.behind(def.float_data());
  return dtype == DType::kFloat64 ? large.behind(def.double_data()) : std::nullopt;
}

Tensor take_bytes(TensorProto& def, const ByteSource& bytes, DType dtype, const Shape& shape) {
  if (bytes.size() != shape.size() * size_of(dtype))
    fail("{} bytes do not make {}", bytes.size(), describe(dtype, shape));
  Tensor tensor = bytes.tensor(dtype, shape);
  def.has_raw_data() ? def.clear_raw_data() : with_list(def, dtype, [](auto& list) { list.Clear(); });
  return tensor;
}

Tensor take_listed_elements(TensorProto& def, const ElementType& type, const Shape& shape) {
  const Tensor stored = with_list(def, type.stored_as, [&](auto& list) { return Tensor::from(shape, take(list)); });
  Tensor tensor = stored.cast(type.dtype);
  if (tensor.cast(type.stored_as) != stored) fail("a value does not fit in {}", to_string(type.dtype));
  return tensor;
}

// Nothing if a Tensor cannot hold it, as one of strings.
std::optional<Tensor> take_tensor(TensorProto& def, const LargeFields& large) {
  const ElementType* type = std::ranges::find(kElementTypes, def.data_type(), &ElementType::code);
  // An element type that the schema lacks is among the unknown fields, and would otherwise pass for FLOAT.
  const bool is_plain = def.data_format() == 0 && !def.has_segment() && def.unknown_fields().empty();
  if (type == std::end(kElementTypes) || !is_plain) return {};
  const Shape shape(take(*def.mutable_dims()));
  def.clear_data_type();
  const std::optional<ByteSource> bytes = bytes_in(def, type->dtype, large);
  return bytes ? take_bytes(def, *bytes, type->dtype, shape) : take_listed_elements(def, *type, shape);
}

void take_initializers(NetDef& def, const LargeFields& large, Net& net) {
  for (TensorProto& initializer : *def.mutable_initializer()) {
    try {
      const std::optional<Tensor> tensor = take_tensor(initializer, large);
      if (!tensor) fail("its element type or format is not supported");
      if (!net.initializers.emplace(initializer.name(), *tensor).second) fail("it is given twice");
    } catch (const Error& error) {
      fail(error, "initializer {}: {}", quote(initializer.name()), error.what());
    }
  }
  def.clear_initializer();
}

void take_types(NetDef& def, Net& net) {
  for (netdef::BlobType& blob : *def.mutable_blob_type()) {
    const ElementType* element = std::ranges::find(kElementTypes, blob.data_type(), &ElementType::code);
    if (element == std::end(kElementTypes) || !blob.unknown_fields().empty()) {
      fail("the type of {} is not supported", quote(blob.name()));
    }
    TensorType type{.dtype = element->dtype, .dim_names = take(*blob.mutable_dim_name())};
    if (blob.has_shape()) type.shape = Shape(take(*blob.mutable_shape()->mutable_dims()));
    const bool names_fit = type.dim_names.empty() || (type.shape && type.shape->rank() == std::ssize(type.dim_names));
    if (!names_fit || (type.shape && std::ranges::any_of(*type.shape, [](int64_t dim) { return dim < -1; }))) {
      fail("the type of {} must have dimensions of -1 or more, and a name for each or for none", quote(blob.name()));
    }
    if (!net.types.emplace(blob.name(), std::move(type)).second) fail("{} has two types", quote(blob.name()));
  }
  def.clear_blob_type();
}

// An argument of the net lists the blobs of each 16-bit type. A reader that ignores it computes the same.
std::string argument_for(Half format) { return fmt::format("backflow/{}", to_string(format)); }

void take_halves(NetDef& def, Net& net) {
  Halves halves;
  auto& arguments = *def.mutable_arg();
  for (const Half format : {Half::kFloat16, Half::kBfloat16}) {
    const auto lists = [&](const ArgumentDef& argument) { return argument.name() == argument_for(format); };
    const auto found = std::find_if(arguments.begin(), arguments.end(), lists);
    if (found == arguments.end()) continue;
    if (std::count_if(found, arguments.end(), lists) > 1) fail("{} is given twice", quote(found->name()));
    for (const std::string& blob : found->strings()) halves[blob] = format;
    arguments.erase(found);
  }
  if (!halves.empty())
    net.provenance = std::make_shared<const detail::Provenance>(detail::Provenance{.halves = halves});
}

void put_halves(const Net& net, NetDef& def) {
  std::map<Half, ArgumentDef*> lists;
  for (const auto& [blob, format] : provenance_of(net).halves) {
    if (!lists.contains(format)) (lists[format] = def.add_arg())->set_name(argument_for(format));
    lists[format]->add_strings(blob);
  }
}

// Hands out the lines of the operators, in the order of the text, and then zeros.
class Lines {
 public:
  Lines() = default;
  explicit Lines(std::string_view text) : lines_(message_lines(text, kWayToSubnet)) {}

  int next() { return used_ < lines_.size() ? lines_[used_++] : 0; }

 private:
  static constexpr std::string_view kWayToSubnet[] = {"op", "arg", "n"};

  std::vector<int> lines_;
  size_t used_ = 0;
};

// What a NetDef's file has beside the message.
struct Input {
  Lines lines;
  LargeFields large;
};

std::string rest_of(const Message& def, const Input& input) {
  return def.ByteSizeLong() == 0 ? "" : input.large.print(def).text();
}

template <class Def>
void respell_device(Def& def) {
  if (!def.device_option().has_cuda_gpu_id()) return;
  def.mutable_device_option()->set_device_id(def.device_option().cuda_gpu_id());
  def.mutable_device_option()->clear_cuda_gpu_id();
}

Net take_net(NetDef& def, Input& input);

Argument::Value take_value(ArgumentDef& def, Input& input) {
  Argument::Value value;
  if (def.has_n()) {
    value.emplace<std::vector<Net>>().push_back(take_net(*def.mutable_n(), input));
    def.clear_n();
  } else if (def.has_f()) {
    value = def.f();
    def.clear_f();
  } else if (def.has_i()) {
    value = def.i();
    def.clear_i();
  } else if (def.has_s()) {
    value = def.s();
    def.clear_s();
  } else if (!def.floats().empty()) {
    value = take(*def.mutable_floats());
  } else if (!def.ints().empty()) {
    value = take(*def.mutable_ints());
  } else if (!def.strings().empty()) {
    value = take(*def.mutable_strings());
  } else if (def.has_t()) {
    // What is not taken stays in the opaque part.
    std::optional<Tensor> tensor = take_tensor(*def.mutable_t(), input.large);
    if (tensor && def.t().ByteSizeLong() == 0) def.clear_t();
    if (tensor) value = std::move(*tensor);
  }
  return value;
}

// A double is written as the float that Caffe2 reads, with a tensor beside it that has all the digits.
void take_unrounded(ArgumentDef& def, Argument& argument) {
  const bool is_double = def.t().data_type() == TensorProto::DOUBLE && def.t().double_data_size() == 1;
  if (!is_double || !std::holds_alternative<float>(argument.value)) return;
  argument.rounded_from = def.t().double_data(0);
  def.clear_t();
}

Argument take_argument(ArgumentDef& def, Input& input, const Operator& op) {
  Argument argument;
  argument.name = def.name();
  if (!argument.name.empty()) def.clear_name();
  const bool is_subnet = def.has_n();
  try {
    argument.value = take_value(def, input);
  } catch (const Error& error) {
    if (is_subnet) throw;
    fail(error, "{}argument {} of {}: {}", op.line > 0 ? fmt::format("line {}: ", op.line) : "", quote(argument.name),
         quote(op.type), error.what());
  }
  take_unrounded(def, argument);
  argument.opaque = rest_of(def, input);
  return argument;
}

Operator take_operator(OperatorDef& def, Input& input) {
  stop_if_cancelled();
  Operator op{.type = def.type(),
              .inputs = take(*def.mutable_input()),
              .outputs = take(*def.mutable_output()),
              .name = def.name(),
              .scope = def.scope(),
              .domain = def.domain(),
              .version = def.op_version(),
              .is_gradient = def.is_gradient_op(),
              .line = input.lines.next()};
  if (!op.type.empty()) def.clear_type();
  if (!op.name.empty()) def.clear_name();
  def.clear_scope();
  if (!op.domain.empty()) def.clear_domain();
  if (op.version != 0) def.clear_op_version();
  if (op.is_gradient) def.clear_is_gradient_op();
  op.arguments.reserve(def.arg_size());
  for (ArgumentDef& argument : *def.mutable_arg()) op.arguments.push_back(take_argument(argument, input, op));
  def.clear_arg();
  respell_device(def);
  op.opaque = rest_of(def, input);
  return op;
}

Net take_net(NetDef& def, Input& input) {
  Net net{.name = def.name(),
          .inputs = take(*def.mutable_external_input()),
          .outputs = take(*def.mutable_external_output())};
  if (!net.name.empty()) def.clear_name();
  net.operators.reserve(def.op_size());
  for (OperatorDef& op : *def.mutable_op()) net.operators.push_back(take_operator(op, input));
  def.clear_op();
  take_initializers(def, input.large, net);
  take_types(def, net);
  take_halves(def, net);
  respell_device(def);
  net.opaque = rest_of(def, input);
  return net;
}

void put_opaque(const std::string& opaque, Message& def) {
  if (!opaque.empty() && !parse_binary(opaque, def)) {
    fail("the opaque bytes of a {} are not fields of one", def.GetDescriptor()->name());
  }
}

template <class Values, class List>
void put(const Values& values, List& list) {
  list.Assign(values.begin(), values.end());
}

// Text has no way to tell one NaN from another.
bool holds_nan(const Tensor& tensor) {
  const auto any_nan = [](auto values) { return std::ranges::any_of(values, [](auto x) { return std::isnan(x); }); };
  if (tensor.dtype() == DType::kFloat32) return any_nan(tensor.values<float>());
  return tensor.dtype() == DType::kFloat64 && any_nan(tensor.values<double>());
}

const ElementType& element_type(DType dtype) { return *std::ranges::find(kElementTypes, dtype, &ElementType::dtype); }

bool is_own_domain(std::string_view domain) {
  return domain == "backflow" || domain == "onnx" || domain == "com.microsoft" || domain == "custom";
}

bool has_argument_of_version_3(const Operator& op) {
  if (!op.domain.empty() || (op.type != "Call" && op.type != "While")) return false;
  return std::ranges::any_of(op.arguments, [](const Argument& one) {
    return one.name == "recompute" || one.name == "isolated" || one.name == "automatic" || one.name == "step_net";
  });
}

// The oldest that can say all that the net holds, or 0 if Caffe2's own format can.
int64_t format_version_for(const Net& net) {
  int64_t version = 0;
  for_each_net(net, [&](const Net& one) {
    if (!one.initializers.empty() || !one.types.empty()) version = std::max<int64_t>(version, 1);
    for (const Operator& op : one.operators) {
      if (!op.scope.empty() || is_own_domain(op.domain)) version = std::max<int64_t>(version, 1);
      if (op.domain.empty() && op.type == "Call") version = std::max<int64_t>(version, 2);
      if (op.domain.empty() && (op.type == "Map" || op.type == "MapGradient")) version = 3;
      if (has_argument_of_version_3(op)) version = 3;
    }
  });
  return version;
}

// Text has no use for `large`, which is then null.
void put_tensor(const Tensor& tensor, TensorProto& def, bool is_own, LargeFields* large) {
  const ElementType& type = element_type(tensor.dtype());
  def.set_data_type(type.code);
  put(tensor.shape(), *def.mutable_dims());
  if ((is_own && tensor.size() > kMostListedElements) || holds_nan(tensor)) {
    const ByteSource bytes = ByteSource::of_tensor(tensor);
    return def.set_raw_data(large != nullptr ? large->hold(bytes) : bytes.text());
  }
  const Tensor stored = tensor.cast(type.stored_as);
  with_list(def, type.stored_as, [&]<class T>(pb::RepeatedField<T>& list) { put(stored.values<T>(), list); });
}

void put_net(const Net& net, NetDef& def, int depth, LargeFields* large);

struct PutValue {
  void operator()(std::monostate) const {}
  void operator()(int64_t value) const { def.set_i(value); }
  void operator()(float value) const { def.set_f(value); }
  void operator()(const std::string& value) const { def.set_s(value); }
  void operator()(const std::vector<int64_t>& values) const { put(values, *def.mutable_ints()); }
  void operator()(const std::vector<float>& values) const { put(values, *def.mutable_floats()); }
  void operator()(const std::vector<std::string>& values) const { put(values, *def.mutable_strings()); }
  void operator()(const Tensor& tensor) const { put_tensor(tensor, *def.mutable_t(), is_own, large); }
  void operator()(const std::vector<Net>& nets) const {
    if (nets.size() != 1) fail("the argument {} holds {} subnets, not one", quote(def.name()), nets.size());
    put_net(nets.front(), *def.mutable_n(), depth + 1, large);
  }

  ArgumentDef& def;
  int depth;
  bool is_own;
  LargeFields* large;
};

void put_operator(const Operator& op, OperatorDef& def, int depth, LargeFields* large) {
  put_opaque(op.opaque, def);
  if (!op.type.empty()) def.set_type(op.type);
  if (!op.name.empty()) def.set_name(op.name);
  if (!op.scope.empty()) def.set_scope(op.scope);
  if (!op.domain.empty()) def.set_domain(op.domain);
  if (op.version != 0) def.set_op_version(op.version);
  if (op.is_gradient) def.set_is_gradient_op(true);
  put(op.inputs, *def.mutable_input());
  put(op.outputs, *def.mutable_output());
  for (const Argument& argument : op.arguments) {
    ArgumentDef& argument_def = *def.add_arg();
    put_opaque(argument.opaque, argument_def);
    if (!argument.name.empty()) argument_def.set_name(argument.name);
    std::visit(PutValue{argument_def, depth, is_own_domain(op.domain), large}, argument.value);
    if (const auto unrounded = argument.unrounded())
      put_tensor(Tensor::scalar(*unrounded), *argument_def.mutable_t(), false, large);
  }
}

void put_net(const Net& net, NetDef& def, int depth, LargeFields* large) {
  check_depth(depth);
  put_opaque(net.opaque, def);
  if (!net.name.empty()) def.set_name(net.name);
  put(net.inputs, *def.mutable_external_input());
  put(net.outputs, *def.mutable_external_output());
  for (const Operator& op : net.operators) put_operator(op, *def.add_op(), depth, large);
  for (const auto& [name, tensor] : net.initializers) {
    TensorProto& initializer = *def.add_initializer();
    initializer.set_name(name);
    put_tensor(tensor, initializer, true, large);
  }
  for (const auto& [name, type] : net.types) {
    netdef::BlobType& blob = *def.add_blob_type();
    blob.set_name(name);
    blob.set_data_type(element_type(type.dtype).code);
    if (type.shape) put(*type.shape, *blob.mutable_shape()->mutable_dims());
    put(type.dim_names, *blob.mutable_dim_name());
  }
}

// It goes before every other fault, which a newer format may be the cause of.
void take_version(NetDef& def) {
  if (def.backflow_version() > kFormatVersion) {
    fail("the net has format version {}, from a newer Backflow. This one reads up to version {}",
         def.backflow_version(), kFormatVersion);
  }
  def.clear_backflow_version();
}

template <class Read>
Net read_netdef(const std::string& source, const Read& read) {
  pb::Arena arena;
  return in_file(source, [&] {
    Net net = read(*NetDef::default_instance().New(&arena));
    net.source = source;
    return net;
  });
}

const NetDef& make_netdef(const Net& net, pb::Arena& arena, LargeFields* large) {
  NetDef& def = *NetDef::default_instance().New(&arena);
  put_net(net, def, 0, large);
  put_halves(net, def);
  if (const int64_t version = format_version_for(net); version > 0) def.set_backflow_version(version);
  return def;
}

}  // namespace

Net read_text_netdef(std::string_view text, const std::string& source) {
  return read_netdef(source, [&](NetDef& def) {
    const std::optional<SyntaxError> error = parse_text(text, def);
    take_version(def);
    check_nesting(def, 0);
    if (error) fail("line {}: {}", error->line, error->message);
    Input input{.lines = Lines(text)};
    return take_net(def, input);
  });
}

Net read_binary_netdef(const ByteSource& bytes, const std::string& source) {
  return read_netdef(source, [&](NetDef& def) {
    Input input;
    const bool parsed = input.large.parse(bytes, def);
    take_version(def);
    check_nesting(def, 0);
    // Many a file is valid in the wire format by chance.
    if (def.op().empty() && (!parsed || !def.unknown_fields().empty())) fail("the file is not a NetDef");
    if (!parsed) fail("the binary NetDef is cut short or damaged, in or after operator {}", def.op_size());
    return take_net(def, input);
  });
}

std::string write_text_netdef(const Net& net) {
  pb::Arena arena;
  return print_text(make_netdef(net, arena, nullptr));
}

ByteSource write_binary_netdef(const Net& net) {
  pb::Arena arena;
  LargeFields large;
  ByteSource bytes = large.print(make_netdef(net, arena, &large));
  checked_size(bytes.size());
  return bytes;
}

}  // namespace backflow::proto
