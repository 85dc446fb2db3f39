// flyback.h: checks arguments, and turns exceptions into statuses.
#include <flyback/flyback.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <string>

#include "standalone/copy.h"
#include "standalone/instance.h"
#include "standalone/model.h"
#include "support/error.h"

struct flyback_model {
  std::shared_ptr<const flyback::LoadedModel> loaded;
};

struct flyback_instance : flyback::ModelInstance {
  using ModelInstance::ModelInstance;
};

namespace flyback {
namespace {

constexpr std::size_t kMostOptionBytes = 4096;  // a larger `size` was never set
constexpr int kMostThreads = 4096;              // OpenMP ends the process if it cannot start a thread

thread_local std::string error_text;
thread_local const char* last_error = "";

flyback_status fail(flyback_status status, const char* message) noexcept {
  try {
    error_text = message;
    last_error = error_text.c_str();
  } catch (const std::bad_alloc&) {
    last_error = "out of memory, even for this error's message";
  }
  return status;
}

flyback_status report_exception() noexcept {
  try {
    throw;
  } catch (const IndexError& error) {
    return fail(FLYBACK_BAD_INDEX, error.what());
  } catch (const BundleError& error) {
    return fail(FLYBACK_BAD_BUNDLE, error.what());
  } catch (const InputError& error) {
    return fail(FLYBACK_BAD_INPUT, error.what());
  } catch (const ToolchainError& error) {
    return fail(FLYBACK_UNAVAILABLE, error.what());
  } catch (const OutOfMemoryError& error) {
    return fail(FLYBACK_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return fail(FLYBACK_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return fail(FLYBACK_INTERNAL_ERROR, error.what());
  } catch (...) {
    return fail(FLYBACK_INTERNAL_ERROR, "an exception of an unknown type");
  }
}

template <class Body>
flyback_status guarded(const Body& body) noexcept {
  try {
    body();
    return FLYBACK_OK;
  } catch (...) {
    return report_exception();
  }
}

void require(bool is_given, const char* name) {
  if (!is_given) throw InputError(concat("expected ", name, ", but got a null pointer"));
}

// An older program's options lack the last fields. A newer one's have more, which must be at their defaults.
template <class Options>
Options read_options(const Options* given) {
  Options options{};
  if (given == nullptr) return options;
  const std::size_t size = given->size;
  if (size < sizeof(size) || size > kMostOptionBytes || size % alignof(Options) != 0) {
    throw InputError(concat("the options' size: expected that of the struct, ", sizeof(Options), ", but got ", size));
  }
  std::memcpy(&options, given, std::min(size, sizeof(Options)));
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (size > sizeof(Options) && std::any_of(bytes + sizeof(Options), bytes + size, [](char at) { return at != 0; })) {
    throw InputError(concat("the options set a field that this library, of API version ", FLYBACK_API_VERSION,
                            ", does not know: update it"));
  }
  return options;
}

const char* name_at(const std::vector<std::string>& names, std::size_t index) {
  return index < names.size() ? names[index].c_str() : nullptr;
}

}  // namespace
}  // namespace flyback

using flyback::concat;
using flyback::guarded;
using flyback::InputError;
using flyback::require;

uint32_t flyback_api_version() { return FLYBACK_API_VERSION; }

const char* flyback_last_error() { return flyback::last_error; }

flyback_status flyback_load(const char* path, const flyback_load_options* options, flyback_model** model) {
  return guarded([&] {
    require(model != nullptr, "a place for the model");
    *model = nullptr;
    require(path != nullptr, "a bundle's path");
    const flyback_load_options read = flyback::read_options(options);
    *model = new flyback_model{std::make_shared<const flyback::LoadedModel>(
        path, read.device != nullptr ? read.device : "", read.verify_weights != 0)};
  });
}

void flyback_model_free(flyback_model* model) { delete model; }

DLDevice flyback_model_device(const flyback_model* model) {
  return model != nullptr ? model->loaded->dl_device() : DLDevice{kDLCPU, 0};
}

size_t flyback_input_count(const flyback_model* model) { return model != nullptr ? model->loaded->inputs.size() : 0; }

size_t flyback_output_count(const flyback_model* model) {
  return model != nullptr ? model->loaded->bundle.outputs.size() : 0;
}

const char* flyback_input_name(const flyback_model* model, size_t index) {
  return model != nullptr ? flyback::name_at(model->loaded->bundle.inputs, index) : nullptr;
}

const char* flyback_output_name(const flyback_model* model, size_t index) {
  return model != nullptr ? flyback::name_at(model->loaded->bundle.outputs, index) : nullptr;
}

flyback_status flyback_input_index(const flyback_model* model, const char* name, size_t* index) {
  return guarded([&] {
    require(model != nullptr, "a model");
    require(name != nullptr, "an input's name");
    require(index != nullptr, "a place for the index");
    const std::vector<std::string>& names = model->loaded->bundle.inputs;
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end()) {
      throw InputError(concat("expected the name of an input (", flyback::join(names), "), but got '", name, "'"));
    }
    *index = found - names.begin();
  });
}

const flyback_input_info* flyback_input(const flyback_model* model, size_t index) {
  return index < flyback_input_count(model) ? &model->loaded->inputs[index].info : nullptr;
}

flyback_status flyback_instance_create(const flyback_model* model, flyback_instance** instance) {
  return guarded([&] {
    require(instance != nullptr, "a place for the instance");
    *instance = nullptr;
    require(model != nullptr, "a model");
    *instance = new flyback_instance(model->loaded);
  });
}

flyback_status flyback_instance_reset(flyback_instance* instance, void* stream) {
  return guarded([&] {
    require(instance != nullptr, "an instance");
    instance->reset(stream);
  });
}

flyback_status flyback_instance_seed(flyback_instance* instance, uint64_t seed) {
  return guarded([&] {
    require(instance != nullptr, "an instance");
    instance->seed(seed);
  });
}

void flyback_instance_free(flyback_instance* instance) { delete instance; }

flyback_status flyback_run(flyback_instance* instance, const DLTensor* inputs, size_t input_count,
                           DLManagedTensorVersioned** outputs, size_t output_count,
                           const flyback_run_options* options) {
  return guarded([&] {
    require(outputs != nullptr || output_count == 0, "a place for the outputs");
    std::fill_n(outputs, output_count, nullptr);
    require(instance != nullptr, "an instance");
    require(inputs != nullptr || input_count == 0, "inputs");
    const flyback_run_options read = flyback::read_options(options);
    require(read.allocator == nullptr || (read.allocator->allocate != nullptr && read.allocator->release != nullptr),
            "both of the allocator's functions");
    if (read.cpu_threads < 0 || read.cpu_threads > flyback::kMostThreads) {
      throw InputError(concat("cpu_threads: expected 0 to ", flyback::kMostThreads, ", but got ", read.cpu_threads));
    }
    instance->run({inputs, input_count}, {outputs, output_count}, read);
  });
}

flyback_status flyback_wait(flyback_instance* instance, void* stream) {
  return guarded([&] {
    require(instance != nullptr, "an instance");
    instance->wait(stream);
  });
}

flyback_status flyback_copy_to(const DLTensor* tensor, DLDevice device, void* stream, DLManagedTensorVersioned** copy) {
  return guarded([&] {
    require(copy != nullptr, "a place for the copy");
    *copy = nullptr;
    require(tensor != nullptr, "a tensor");
    *copy = flyback::copy_to_device(*tensor, device, stream);
  });
}
