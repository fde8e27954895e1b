#include "proto/formats.h"
#include "proto/onnx.pb.h"
#include "runtime/fail.h"
#include "tests/fuzz/targets.h"

namespace backflow::fuzz {
namespace {

using proto::Message;
using Field = google::protobuf::FieldDescriptor;

// All the messages and strings inside a model.
struct Parts {
  void collect(Message& message) {
    messages.push_back(&message);
    const auto& access = *message.GetReflection();
    std::vector<const Field*> fields;
    access.ListFields(message, &fields);
    for (const Field* field : fields) {
      const bool repeated = field->is_repeated();
      for (int i = 0; i < (repeated ? access.FieldSize(message, field) : 1); ++i) {
        if (field->cpp_type() == Field::CPPTYPE_MESSAGE) {
          collect(repeated ? *access.MutableRepeatedMessage(&message, field, i)
                           : *access.MutableMessage(&message, field));
        } else if (field->cpp_type() == Field::CPPTYPE_STRING) {
          strings.push_back(repeated ? access.GetRepeatedString(message, field, i) : access.GetString(message, field));
        }
      }
    }
  }

  std::vector<Message*> messages;
  std::vector<std::string> strings{"", "../outside", "\x1b[2J", "If", "Loop", "Scan", "location", "offset", "length"};
};

// Sets the field, or adds to its list.
void give_value(Message& message, const Field* field, const Parts& donor, Dice& dice) {
  const auto& access = *message.GetReflection();
  const auto put = [&](auto set, auto add, auto value) {
    (access.*(field->is_repeated() ? add : set))(&message, field, std::move(value));
  };
  using Access = google::protobuf::Reflection;
  switch (field->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return put(&Access::SetInt32, &Access::AddInt32, static_cast<int32_t>(dice.integer()));
    case Field::CPPTYPE_INT64:
      return put(&Access::SetInt64, &Access::AddInt64, dice.chance(4) ? int64_t(dice.below(28)) : dice.integer());
    case Field::CPPTYPE_FLOAT:
      return put(&Access::SetFloat, &Access::AddFloat, static_cast<float>(dice.real()));
    case Field::CPPTYPE_STRING:  // SetString is overloaded.
      return field->is_repeated() ? access.AddString(&message, field, dice.pick(donor.strings))
                                  : access.SetString(&message, field, dice.pick(donor.strings));
    case Field::CPPTYPE_ENUM:
      return put(&Access::SetEnumValue, &Access::AddEnumValue, static_cast<int>(dice.below(16)));
    case Field::CPPTYPE_MESSAGE: {
      Message* inner =
          field->is_repeated() ? access.AddMessage(&message, field) : access.MutableMessage(&message, field);
      std::vector<Message*> alike = donor.messages;
      std::erase_if(alike, [&](const Message* part) { return part->GetDescriptor() != field->message_type(); });
      if (!alike.empty()) inner->CopyFrom(*dice.pick(alike));
      return;
    }
    default:
      return;
  }
}

}  // namespace

std::string mutate_onnx(const std::string& bytes, const std::string& other, Dice& dice) {
  onnx::pb::ModelProto model;
  onnx::pb::ModelProto donor_model;
  if (!proto::parse_binary(bytes, model) || !proto::parse_binary(other, donor_model)) fail("this is not a model");
  Parts own;
  Parts donor;
  own.collect(model);
  donor.collect(donor_model);

  Message& message = *dice.pick(own.messages);
  const auto& access = *message.GetReflection();
  const auto& type = *message.GetDescriptor();
  if (type.field_count() == 0) return bytes;
  std::vector<const Field*> present;
  access.ListFields(message, &present);
  const Field* field = present.empty() || dice.chance(4) ? type.field(static_cast<int>(dice.below(type.field_count())))
                                                         : dice.pick(present);
  const bool adds = !dice.chance(4);
  if (adds) give_value(message, field, donor, dice);
  if (!field->is_repeated()) {
    if (!adds) access.ClearField(&message, field);
  } else if (const int size = access.FieldSize(message, field); size > 0) {
    access.SwapElements(&message, field, static_cast<int>(dice.below(size)), size - 1);
    if (!adds || dice.chance(2)) access.RemoveLast(&message, field);
  }
  return proto::print_binary(model);
}

}  // namespace backflow::fuzz
