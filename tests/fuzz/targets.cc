#include "tests/fuzz/targets.h"

#include <backflow/backflow.h>

#include <fstream>
#include <limits>
#include <mutex>
#include <thread>

#include "data/numbers.h"
#include "proto/netdef.h"
#include "runtime/fail.h"
#include "runtime/reserved.h"
#include "runtime/text.h"
#include "tests/small/scalar_programs.h"
#include "tests/support/limits.h"
#include "tests/support/scratch.h"
#include "train/checkpoint.h"

namespace backflow::fuzz {
namespace {

const test::Scratch& scratch() {
  static const test::Scratch folder;
  return folder;
}

// Not synced, which would take most of the time.
std::string as_file(const std::string& bytes) {
  std::string path = scratch().path("input");
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

template <class Action>
void may_refuse(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    const auto is_control = [](char c) { return c != '\n' && static_cast<uint8_t>(c) < ' '; };
    if (message.empty() || !is_utf8(message) || std::ranges::any_of(message, is_control)) {
      throw Finding("a message is not plain text: " + quote(message));
    }
  }
}

void take_arrays(const std::string& bytes) {
  const std::string path = as_file(bytes);
  TensorMap tensors;
  may_refuse([&] { tensors["array"] = load_tensor(path); });
  may_refuse([&] { tensors = load_tensors(path); });
  if (tensors.empty()) return;
  const std::string copy = scratch().path(bytes.size() % 2 == 0 ? "copy.npz" : "copy.safetensors");
  save_tensors(tensors, copy);
  if (load_tensors(copy) != tensors) throw Finding("arrays change when they are saved and loaded");
}

// The bytes are the index. It has two shards beside it.
void take_shard_index(const std::string& bytes) {
  static std::once_flag once;
  std::call_once(once, [] {
    const Tensor one = Tensor::scalar(1.0F);
    save_tensors({{"w", one}}, scratch().path("a.safetensors"));
    data::save_named({{{"x", one}, {"y", one}}, {{"y", Half::kBfloat16}}}, scratch().path("b.safetensors"));
  });
  load_tensors(as_file(bytes));
}

std::vector<std::string> shard_index_seeds() {
  return {
      R"({"metadata": {"total_size": 10}, "weight_map": {"w": "a.safetensors", "x": "b.safetensors", "y": "b.safetensors"}})"};
}

void take_table(const std::string& bytes) {
  const Table table = load_table(as_file(bytes));
  std::vector<Column> columns;
  for (const std::string& name : table.columns()) {
    if (columns.size() == 8) break;
    may_refuse([&] { encode(table, fit_encoding(table, name, true)); });
    may_refuse([&] { encode(table, fit_encoding(table, name + "@class")); });
    may_refuse([&] { encode(table, fit_encoding(table, name + "@onehot", {.missing = Missing::kMean})); });
    may_refuse([&] { encode(table, fit_encoding(table, name, {.dtype = DType::kInt64})); });
    columns.push_back({.name = name, .text = table.text(name)});
  }
  save_table(columns, scratch().path("copy.csv"));
}

// Each of the small languages that a flag, an argument or a weight file may hold.
void take_words(const std::string& text) {
  static const Table table =
      load_table(as_file("age,Höhe (m),pixel0,pixel1,a:b,-c,kind\n1,2,3,4,5,6,x\n2,1,0,3,2,1,y\n"));
  const Tensor matrix = Tensor::full(DType::kFloat32, {2, 2}, 1);
  data::parse_number(text);
  may_refuse([&] { encode(table, fit_encoding(table, text, true)); });
  may_refuse([&] {
    const Tensor json = Tensor::from({std::ssize(text)}, std::vector<uint8_t>(text.begin(), text.end()));
    for (const auto& [blob, encoding] : stored_encodings({{std::string(kEncodingsBlob), json}}))
      encode(table, encoding);
  });
  may_refuse([&] {
    const auto leaves = std::ranges::count_if(text, [](char c) { return c == 'r' || c == 'n' || c == 'v'; });
    const Nest nest = unflatten<Nest>({Arrays(leaves, matrix), text});
    if (std::cmp_not_equal(flatten(nest).leaves.size(), leaves)) throw Finding("a nest loses leaves");
    if (nest.size() > 0) nest[nest.size() - 1];
  });
  may_refuse([&] {
    Net net{.initializers = {{"w", matrix}}};
    net.add("Sin", {"w"}, {"y"}).scope = text;
    choose_parameters(net, net.initializers, {text});
  });
  may_refuse([&] {
    Net net{.initializers = {{"a", matrix}}};
    Operator& op = net.add("Einsum", std::vector<std::string>(std::ranges::count(text, ',') + 1, "a"), {"y"});
    op.arguments.emplace_back("equation", Argument::Value(text));
    op.domain = "onnx";
    op.version = 12;
    exercise(net);
  });
}

void take_netdef(const std::string& bytes) {
  const Net net = load_net(as_file(bytes));
  const ByteSource binary = proto::write_binary_netdef(net);
  may_refuse([&] { validate(net); });
  const std::string text = to_text(net);
  try {
    if (to_text(parse_net(text)) != text || to_text(proto::read_binary_netdef(binary, "")) != text) {
      throw Finding("a net changes when it is saved and loaded:\n" + text);
    }
  } catch (const Error& error) {
    throw Finding(fmt::format("a saved net does not load: {}\n{}", error.what(), text));
  }
}

void take_onnx(const std::string& bytes) {
  const std::string path = as_file(bytes);
  const Net net = load_net(path);
  may_refuse([&] { save_onnx_weights(path, net.initializers, scratch().path("tuned.onnx")); });
  exercise(net);
}

void take_program(const std::string& bytes) { exercise(load_net(as_file(bytes))); }

std::string mutate_program(const std::string& bytes, const std::string& other, Dice& dice) {
  Net net = load_net(as_file(bytes));
  const Net donor = load_net(as_file(other));
  do {
    mutate_net(net, donor, dice);
  } while (dice.chance(3));
  return proto::write_binary_netdef(net).text();
}

// The bytes are the generator's choices, so a change to one changes a part of the program.
void take_scalars(const std::string& bytes) {
  size_t next = 0;
  const Net net =
      test::scalar_program([&](size_t bound) { return next < bytes.size() ? uint8_t(bytes[next++]) % bound : 0; });
  const std::string gap = test::disagreement(net);
  if (!gap.empty()) throw Finding(gap + "\n" + to_text(net));
}

void train_in(const std::string& folder, bool stop_early) {
  Net net;
  net.add("Mul", {"x", "w"}, {"y"}, {{"broadcast", 1}});
  net.add("SumSqrElements", {"y"}, {"loss"});
  Workspace weights;
  weights.set("w", Tensor::full(DType::kFloat32, {2}, 1));
  const auto stop = [&](const Progress& progress) {
    if (stop_early && progress.step == 3) throw Cancelled();
  };
  train(net, weights, {{"x", Tensor::full(DType::kFloat32, {4, 2}, 0.5)}},
        {.batch = 2,
         .epochs = 2,
         .on_step = stop,
         .checkpoints = {.folder = folder, .resume = true},
         .logs = {scratch().path("log.csv"), scratch().path("log.svg")}});
}

// The input gets a right checksum, so that what lies behind that check is reached.
void take_checkpoint(const std::string& bytes) {
  data::FileStream stream(as_file(bytes));
  data::Metadata texts;
  const TensorMap tensors = data::read_safetensors(stream, &texts);
  texts.erase("checksum");
  const test::Scratch folder;
  CheckpointFolder(folder.path("")).write(3, texts, tensors);
  train_in(folder.path(""), false);
}

std::vector<std::string> checkpoint_seeds() {
  const test::Scratch folder;
  try {
    train_in(folder.path(""), true);
  } catch (const Cancelled&) {
    return {read_file(folder.path(folder.files().at(0)))};
  }
  throw Finding("training was not cancelled");
}

// A flag that turns true half a second after each call. A run that then goes on shows as a timeout.
const std::atomic<bool>& fresh_deadline() {
  static std::atomic<int> ticks = 0;
  static std::atomic<bool> is_over = false;
  static const std::jthread clock([](const std::stop_token& finished) {
    while (!finished.stop_requested()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      is_over = ++ticks > 10;
    }
  });
  ticks = 0;
  is_over = false;
  return is_over;
}

}  // namespace

int64_t Dice::integer() {
  using Wide = std::numeric_limits<int64_t>;
  constexpr int64_t kEdges[] = {17,        64,        127,       255,       1000,        65536,       INT32_MAX,
                                INT32_MIN, 1LL << 32, 1LL << 58, 1LL << 62, Wide::max(), Wide::min(), Wide::max() - 1,
                                -1000};
  return chance(8) ? pick(kEdges) : chance(3) ? static_cast<int64_t>(below(14)) - 4 : static_cast<int64_t>(below(4));
}

double Dice::real() {
  constexpr double kEdges[] = {0, -0.0, 1, -1, 0.5, 2, 1e-30, 1e30, -1e30, 3e9, INFINITY, -INFINITY, NAN};
  return chance(3) ? pick(kEdges) : static_cast<double>(below(4001)) / 1000 - 2;
}

std::span<const Target> targets() {
  static constexpr Target kTargets[] = {
      {"arrays", take_arrays, array_seeds},
      {"shards", take_shard_index, shard_index_seeds},
      {"tables", take_table, table_seeds},
      {"words", take_words, word_seeds},
      {"checkpoints", take_checkpoint, checkpoint_seeds},
      {"netdef", take_netdef, netdef_seeds},
      {"onnx", take_onnx, onnx_seeds, mutate_onnx},
      {"programs", take_program, program_seeds, mutate_program},
      {"scalars", take_scalars, scalar_seeds},
  };
  return kTargets;
}

const Target& target_called(std::string_view name) {
  const auto found = std::ranges::find(targets(), name, &Target::name);
  if (found == targets().end()) fail("there is no target {}", quote(name));
  return *found;
}

void try_input(const Target& target, const std::string& bytes) {
  const test::WithLimit memory(Limit::kMemoryBytes, 4 << 20);
  const test::WithLimit unpacked(Limit::kDecompressedBytes, 1 << 20);
  const test::WithLimit nodes(Limit::kFunctionNodes, 1000);
  const test::WithLimit trips(Limit::kLoopTrips, 20);
  try {
    const CancelWhen deadline(fresh_deadline());
    may_refuse([&] { target.take(bytes); });
  } catch (const Cancelled&) {
    return;  // A slow model is no fault, as long as it can be stopped.
  }
}

}  // namespace backflow::fuzz
