#include "trace/compiled.h"

#include "ops/registry.h"
#include "runtime/name_table.h"

namespace backflow::detail {

CompiledRecording::CompiledRecording(const Recording& recording, int threads)
    : recording_(recording),
      executable_(recording.net, {.fetch = recording.fetches(), .keep_state = false, .threads = threads}) {
  NameTable inputs;
  for (const std::string& name : executable_.inputs()) inputs.intern(name);
  for (const std::string& name : recording.net.inputs) argument_places_.push_back(inputs.find(name));
  for (const Capture& capture : recording.dependencies.parameters) {
    parameter_places_.push_back(inputs.find(capture.blob));
  }
  key_place_ = inputs.find(kRandomState);
}

Blob* CompiledRecording::execute(Executable::Run& run, const NestWriter& arguments) const {
  const Dependencies& dependencies = recording_.dependencies;
  const std::span<Blob> inputs = run.inputs();
  for (size_t i = 0; i < argument_places_.size(); ++i) {
    const NestWriter::Leaf& leaf = arguments.leaves()[i];
    if (leaf.array != nullptr && leaf.array->is_traced()) fail_escaped();
    if (argument_places_[i] >= 0) put_leaf(leaf, inputs[argument_places_[i]]);
  }
  for (size_t i = 0; i < parameter_places_.size(); ++i) {
    if (parameter_places_[i] >= 0) inputs[parameter_places_[i]] = dependencies.parameters[i].parameter.tensor();
  }
  if (key_place_ >= 0) inputs[key_place_] = random_key();

  const std::span<Blob> fetches = run.on_inputs();
  Blob* changed = fetches.data() + recording_.net.outputs.size();
  for (const Capture& capture : dependencies.parameters) {
    if (capture.is_written) Inside::state(capture.parameter)->store(take_tensor(*changed++));
  }
  if (dependencies.is_random) random_key() = take_tensor(*changed);
  return fetches.data();
}

Flat CompiledRecording::run(const Flat& arguments) const {
  return Inside::flat(Call(*this, NestWriter(arguments)).result.nest());
}

Flat run_once(const FlatFunction& f, const Flat& arguments) {
  const Recording recording(f, arguments);
  return CompiledRecording(recording, 0).run(arguments);
}

}  // namespace backflow::detail
