// A descriptor of cuDNN's backend API, whose attributes take their tags from their C++ types.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "runtime/cuda/cudnn.h"

namespace flyback {

class CudnnDescriptor {
 public:
  CudnnDescriptor(const Cudnn& dnn, Cudnn::Kind kind) : dnn_(dnn) {
    dnn.check(dnn.create_descriptor(kind, &raw_), "make a descriptor");
  }
  CudnnDescriptor(CudnnDescriptor&& other) noexcept : dnn_(other.dnn_), raw_(std::exchange(other.raw_, nullptr)) {}
  ~CudnnDescriptor() {
    if (raw_ != nullptr) dnn_.destroy_descriptor(raw_);
  }

  [[nodiscard]] Cudnn::Descriptor raw() const { return raw_; }

  template <class Value>
  void set(Cudnn::Attribute name, const Value* values, std::int64_t count) {
    dnn_.check(dnn_.set(raw_, name, tag<Value>(), count, static_cast<const void*>(values)), "set an attribute");
  }
  template <class Value>
  void set(Cudnn::Attribute name, Value value) {
    set(name, &value, 1);
  }

  [[nodiscard]] Cudnn::Status finalize() { return dnn_.finalize(raw_); }

  // Fills the start of `values`, and returns how many the attribute has, which may be more. To get descriptors, pass
  // new ones of the right kind.
  template <class Value>
  std::int64_t get(Cudnn::Attribute name, Value* values, std::int64_t capacity) const {
    std::int64_t count = 0;
    dnn_.check(dnn_.get(raw_, name, tag<Value>(), capacity, &count, static_cast<void*>(values)), "read an attribute");
    return count;
  }

 private:
  template <class Value>
  static constexpr Cudnn::ValueType tag() {
    if constexpr (std::is_same_v<Value, Cudnn::Handle>)
      return Cudnn::kHandleValue;
    else if constexpr (std::is_same_v<Value, Cudnn::Descriptor>)
      return Cudnn::kDescriptorValue;
    else if constexpr (std::is_same_v<Value, Cudnn::DataType>)
      return Cudnn::kDataTypeValue;
    else if constexpr (std::is_same_v<Value, Cudnn::ConvolutionMode>)
      return Cudnn::kConvolutionModeValue;
    else if constexpr (std::is_same_v<Value, Cudnn::SearchMode>)
      return Cudnn::kSearchModeValue;
    else if constexpr (std::is_same_v<Value, Cudnn::NumericalNote>)
      return Cudnn::kNumericalNoteValue;
    else if constexpr (std::is_same_v<Value, Cudnn::BehaviorNote>)
      return Cudnn::kBehaviorNoteValue;
    else if constexpr (std::is_same_v<Value, std::int64_t>)
      return Cudnn::kInt64Value;
    else if constexpr (std::is_same_v<Value, float>)
      return Cudnn::kFloatValue;
    else if constexpr (std::is_same_v<Value, double>)
      return Cudnn::kDoubleValue;
    else {
      static_assert(std::is_same_v<Value, void*>, "cuDNN has no tag for this type");
      return Cudnn::kPointerValue;
    }
  }

  const Cudnn& dnn_;
  Cudnn::Descriptor raw_ = nullptr;
};

}  // namespace flyback
