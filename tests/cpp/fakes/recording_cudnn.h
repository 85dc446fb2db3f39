// A cuDNN that runs nothing, offers the engines that a test gives it, and records what it is asked to execute.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "fakes/recording_driver.h"
#include "runtime/cuda/cudnn.h"

namespace flyback {

struct FakeEngine {
  int id = 0;
  std::vector<int> numerical_notes = {};
  std::vector<int> behavior_notes = {};
  std::int64_t workspace_bytes = 0;
  bool finalizes = true;
  bool executes = true;
};

// Setting a descriptor as an attribute copies it.
struct RecordedDescriptor {
  Cudnn::Kind kind;
  bool is_final = false;
  std::map<int, std::vector<std::int64_t>> values = {};  // floats are truncated
  std::map<int, Cudnn::ValueType> types = {};
  std::map<int, std::shared_ptr<const RecordedDescriptor>> children = {};
  FakeEngine engine = {};

  const RecordedDescriptor& operator[](Cudnn::Attribute name) const { return *children.at(name); }
};

struct RecordedConvolution {
  int engine;
  RecordedDescriptor operation;
  RecordedDescriptor pack;
  Cudnn::Handle handle;
  void* stream;
};

// It stands in for the system's library while it lives. It needs a RecordingDriver.
class RecordingCudnn {
 public:
  static constexpr Cudnn::Status kBadParameter = 2000;
  static constexpr Cudnn::Status kNotSupported = 3000;

  std::map<std::int64_t, std::vector<FakeEngine>> engines{{Cudnn::kSearchA, {{}}}};  // a search in another mode fails
  std::function<void()> while_executing;

  int searches = 0;
  std::vector<RecordedConvolution> calls;
  std::map<Cudnn::Descriptor, std::unique_ptr<RecordedDescriptor>> live;

  RecordingCudnn() {
    self = this;
    table_.get_status_string = [](int) { return "a fake failure"; };
    table_.get_last_error = [](char* message, std::size_t capacity) { std::strncpy(message, "its reason", capacity); };
    table_.create = [](Cudnn::Handle* handle) {
      *handle = reinterpret_cast<Cudnn::Handle>(self->streams_.size() + 1);
      self->streams_[*handle] = nullptr;
      return RecordingDriver::current_device >= 0 && RecordingDriver::allows_set_up() ? 0 : kBadParameter;
    };
    table_.set_stream = [](Cudnn::Handle handle, void* stream) {
      self->streams_.at(handle) = stream;
      return 0;
    };
    table_.create_descriptor = [](Cudnn::Kind kind, Cudnn::Descriptor* made) {
      auto descriptor = std::make_unique<RecordedDescriptor>(RecordedDescriptor{kind});
      *made = reinterpret_cast<Cudnn::Descriptor>(descriptor.get());
      self->live[*made] = std::move(descriptor);
      return 0;
    };
    table_.destroy_descriptor = [](Cudnn::Descriptor raw) { return self->live.erase(raw) == 1 ? 0 : kBadParameter; };
    table_.set = set;
    table_.get = get;
    table_.finalize = finalize;
    table_.execute = execute;
    replace_cudnn(&table_);
  }
  RecordingCudnn(const RecordingCudnn&) = delete;
  RecordingCudnn& operator=(const RecordingCudnn&) = delete;
  ~RecordingCudnn() { replace_cudnn(nullptr); }

 private:
  static RecordedDescriptor& at(Cudnn::Descriptor raw) { return *self->live.at(raw); }

  template <class Value>
  static std::vector<std::int64_t> read(const void* values, std::int64_t count) {
    std::vector<Value> copy(count);
    std::memcpy(copy.data(), values, count * sizeof(Value));
    return {copy.begin(), copy.end()};
  }

  static int set(Cudnn::Descriptor raw, Cudnn::Attribute name, Cudnn::ValueType type, std::int64_t count,
                 const void* values) {
    RecordedDescriptor& descriptor = at(raw);
    if (descriptor.is_final) return kBadParameter;
    descriptor.types[name] = type;
    switch (type) {
      case Cudnn::kDescriptorValue: {
        const RecordedDescriptor& child = at(*static_cast<const Cudnn::Descriptor*>(values));
        descriptor.children[name] = std::make_shared<RecordedDescriptor>(child);
        return child.is_final ? 0 : kBadParameter;
      }
      case Cudnn::kFloatValue: descriptor.values[name] = read<float>(values, count); break;
      case Cudnn::kDoubleValue: descriptor.values[name] = read<double>(values, count); break;
      case Cudnn::kHandleValue:
      case Cudnn::kPointerValue:
      case Cudnn::kInt64Value: descriptor.values[name] = read<std::int64_t>(values, count); break;
      default: descriptor.values[name] = read<int>(values, count);
    }
    return 0;
  }

  static int get(Cudnn::Descriptor raw, Cudnn::Attribute name, Cudnn::ValueType /*type*/, std::int64_t capacity,
                 std::int64_t* count, void* values) {
    const RecordedDescriptor& descriptor = at(raw);
    if (!descriptor.is_final) return kBadParameter;
    const auto fill = [&](std::int64_t index, const FakeEngine& engine) {
      RecordedDescriptor& result = at(static_cast<Cudnn::Descriptor*>(values)[index]);
      result.engine = engine;
      result.children = descriptor.children;
      result.is_final = true;
    };
    *count = 1;
    if (name == Cudnn::kSearchResults) {
      const std::vector<FakeEngine>& found = self->engines.at(descriptor.values.at(Cudnn::kSearchMode)[0]);
      *count = std::ssize(found) + (capacity == 0 ? 1 : 0);  // the first answer is only a bound
      for (std::int64_t index = 0; index < std::min(capacity, *count); ++index) fill(index, found[index]);
    } else if (name == Cudnn::kConfigEngine) {
      fill(0, descriptor.engine);
    } else if (name == Cudnn::kPlanWorkspaceBytes) {
      *static_cast<std::int64_t*>(values) = descriptor[Cudnn::kPlanConfig].engine.workspace_bytes;
    } else {
      const FakeEngine& engine = descriptor.engine;
      const auto& notes = name == Cudnn::kEngineNumericalNotes ? engine.numerical_notes : engine.behavior_notes;
      *count = std::ssize(notes);
      if (*count > 0) std::memcpy(values, notes.data(), notes.size() * sizeof(int));
    }
    return 0;
  }

  static int finalize(Cudnn::Descriptor raw) {
    RecordedDescriptor& descriptor = at(raw);
    if (descriptor.kind == Cudnn::kSearch) {
      ++self->searches;
      if (!self->engines.contains(descriptor.values.at(Cudnn::kSearchMode)[0])) return kNotSupported;
    }
    if (descriptor.kind == Cudnn::kPlan) {
      if (!descriptor[Cudnn::kPlanConfig].engine.finalizes || !RecordingDriver::allows_set_up()) return kNotSupported;
    }
    descriptor.is_final = true;
    return 0;
  }

  static int execute(Cudnn::Handle handle, Cudnn::Descriptor plan, Cudnn::Descriptor pack) {
    const bool is_its_handle = at(plan).values.at(Cudnn::kPlanHandle)[0] == reinterpret_cast<std::int64_t>(handle);
    if (!at(plan).is_final || !at(pack).is_final || !is_its_handle) return kBadParameter;
    const RecordedDescriptor& config = at(plan)[Cudnn::kPlanConfig];
    if (!config.engine.executes) return kNotSupported;
    if (const auto action = std::exchange(self->while_executing, nullptr)) action();
    const RecordedConvolution call{config.engine.id, config[Cudnn::kSearchGraph][Cudnn::kGraphOperations], at(pack),
                                   handle, self->streams_.at(handle)};
    RecordingDriver::enqueue(call.stream, [call](void* stream) { self->calls.emplace_back(call).stream = stream; });
    return 0;
  }

  static inline RecordingCudnn* self = nullptr;
  Cudnn table_;
  std::map<Cudnn::Handle, void*> streams_;
};

}  // namespace flyback
