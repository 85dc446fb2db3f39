// flyback.h for C++17: handles that free themselves, and exceptions in place of statuses. flyback.h documents each
// call.
#ifndef FLYBACK_FLYBACK_HPP
#define FLYBACK_FLYBACK_HPP

#include <flyback/flyback.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace flyback {
inline namespace v1 {

class RuntimeError : public std::runtime_error {
 public:
  RuntimeError(flyback_status status, const std::string& message) : std::runtime_error(message), status_(status) {}

  [[nodiscard]] flyback_status status() const { return status_; }

  // Throws what a call of the C API has just reported, unless it succeeded.
  static void check(flyback_status status) {
    if (status != FLYBACK_OK) throw RuntimeError(status, flyback_last_error());
  }

 private:
  flyback_status status_;
};

// Owns an output, or any other DLPack tensor. It may outlive its instance and model.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(DLManagedTensorVersioned* managed) : managed_(managed) {}

  // What Instance::run() takes.
  [[nodiscard]] const DLTensor& view() const { return managed_->dl_tensor; }
  [[nodiscard]] std::vector<std::int64_t> shape() const { return {view().shape, view().shape + view().ndim}; }

  template <class Element = void>
  [[nodiscard]] Element* data() const {
    return static_cast<Element*>(static_cast<void*>(static_cast<char*>(view().data) + view().byte_offset));
  }

  // The caller then calls its deleter.
  [[nodiscard]] DLManagedTensorVersioned* release() { return managed_.release(); }

 private:
  struct Free {
    void operator()(DLManagedTensorVersioned* managed) const {
      if (managed->deleter != nullptr) managed->deleter(managed);
    }
  };
  std::unique_ptr<DLManagedTensorVersioned, Free> managed_;
};

inline Tensor copy_to(const DLTensor& tensor, DLDevice device, void* stream = nullptr) {
  DLManagedTensorVersioned* copy = nullptr;
  RuntimeError::check(flyback_copy_to(&tensor, device, stream, &copy));
  return Tensor(copy);
}

class Model {
 public:
  // The options' `size` is filled in.
  explicit Model(const std::string& path, flyback_load_options options = {}) {
    options.size = sizeof(options);
    flyback_model* model = nullptr;
    RuntimeError::check(flyback_load(path.c_str(), &options, &model));
    model_.reset(model);
  }

  [[nodiscard]] flyback_model* get() const { return model_.get(); }
  [[nodiscard]] DLDevice device() const { return flyback_model_device(get()); }
  [[nodiscard]] std::size_t input_count() const { return flyback_input_count(get()); }
  [[nodiscard]] std::size_t output_count() const { return flyback_output_count(get()); }
  [[nodiscard]] std::string input_name(std::size_t index) const { return found(flyback_input_name(get(), index)); }
  [[nodiscard]] std::string output_name(std::size_t index) const { return found(flyback_output_name(get(), index)); }
  [[nodiscard]] const flyback_input_info& input(std::size_t index) const { return *found(flyback_input(get(), index)); }

  [[nodiscard]] std::size_t input_index(const std::string& name) const {
    std::size_t index = 0;
    RuntimeError::check(flyback_input_index(get(), name.c_str(), &index));
    return index;
  }

 private:
  template <class Result>
  static const Result* found(const Result* result) {
    if (result == nullptr) throw RuntimeError(FLYBACK_BAD_INPUT, "the model has no input or output of that index");
    return result;
  }

  struct Free {
    void operator()(flyback_model* model) const { flyback_model_free(model); }
  };
  std::unique_ptr<flyback_model, Free> model_;
};

// It may outlive its model.
class Instance {
 public:
  explicit Instance(const Model& model) : output_count_(model.output_count()) {
    flyback_instance* instance = nullptr;
    RuntimeError::check(flyback_instance_create(model.get(), &instance));
    instance_.reset(instance);
  }

  [[nodiscard]] flyback_instance* get() const { return instance_.get(); }

  // The options' `size` is filled in.
  std::vector<Tensor> run(const std::vector<DLTensor>& inputs, flyback_run_options options = {}) {
    options.size = sizeof(options);
    std::vector<DLManagedTensorVersioned*> made(output_count_);
    std::vector<Tensor> outputs;
    outputs.reserve(made.size());
    RuntimeError::check(flyback_run(get(), inputs.data(), inputs.size(), made.data(), made.size(), &options));
    for (DLManagedTensorVersioned* output : made) outputs.emplace_back(output);
    return outputs;
  }

  // For a kernel: its inputs, and then the tensors to write its outputs to.
  void run_into(const std::vector<DLTensor>& inputs_and_outputs, flyback_run_options options = {}) {
    options.size = sizeof(options);
    RuntimeError::check(flyback_run(get(), inputs_and_outputs.data(), inputs_and_outputs.size(), nullptr, 0, &options));
  }

  void reset(void* stream = nullptr) { RuntimeError::check(flyback_instance_reset(get(), stream)); }
  void seed(std::uint64_t seed) { RuntimeError::check(flyback_instance_seed(get(), seed)); }
  void wait(void* stream = nullptr) { RuntimeError::check(flyback_wait(get(), stream)); }

 private:
  struct Free {
    void operator()(flyback_instance* instance) const { flyback_instance_free(instance); }
  };
  std::unique_ptr<flyback_instance, Free> instance_;
  std::size_t output_count_;
};

}  // namespace v1
}  // namespace flyback

#endif
